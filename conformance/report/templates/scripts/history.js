// Keeps the address and the page in step. Each entry of the browser's history also notes the reader's place:
// the scroll position, the focus, the open sections and the length of the list. Back and a reload restore it.

const SETTLE_MILLISECONDS = 400; // browsers limit how often a page may write to its history

function pathTo(node) {
  const parent = node?.parentElement;
  return parent ? [...pathTo(parent), [...parent.children].indexOf(node)] : [];
}

const nodeAt = (path) => path.reduce((node, index) => node?.children[index], document.documentElement);
const sections = () => [...document.querySelectorAll("header details, main details")];

class PageHistory {
  // `page` has `show(view, rows)`, `arrive(view)` and `rows`.
  constructor(page) {
    this.page = page;
    history.scrollRestoration = "manual";
    addEventListener("popstate", () => this.follow());
    addEventListener("click", (event) => this.clicked(event));
    addEventListener("beforeunload", () => this.notePlace());
    for (const type of ["scroll", "focusin", "toggle"]) addEventListener(type, () => this.noteSoon(), true);
  }

  follow() {
    this.leaving = false;
    this.view = readAddress(location.hash);
    const place = history.state?.place;
    this.page.show(this.view, place?.rows);
    if (place) this.restore(place);
    else this.page.arrive(this.view);
  }

  // `step` names what made the entry. Steps of one name in a row share an entry, as the letters of a word do.
  go(view, step = "") {
    const address = writeAddress(view);
    if (address === writeAddress(this.view)) return;
    if (step && history.state?.step === step) {
      history.replaceState({ ...history.state, place: null }, "", address);
    } else {
      this.notePlace();
      history.pushState({ step, previous: writeAddress(this.view) }, "", address);
    }
    this.view = view;
    this.page.show(view);
    this.noteSoon();
  }

  // Changes the address, and adds nothing for Back to undo.
  amend(change) {
    this.view = { ...this.view, ...change };
    history.replaceState({ place: this.place() }, "", writeAddress(this.view));
  }

  endStep() {
    history.replaceState({ ...history.state, step: "" }, "");
  }

  closeCase() {
    if (!this.view.case) return;
    if (history.state?.previous !== writeAddress({ ...this.view, ...NO_CASE })) return this.amend(NO_CASE);
    this.leaving = true; // to write to the history now could cancel the step back
    history.back();
  }

  clicked(event) {
    const link = event.target.closest("a[href^='#']");
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    link.focus({ preventScroll: true }); // Safari does not focus a link that is clicked
    const view = followed(this.view, readAddress(link.hash));
    this.go(view);
    if (!view.case) this.page.arrive(view);
  }

  place() {
    const open = sections().map((details) => details.open);
    return { scroll: scrollY, focus: pathTo(document.activeElement), open, rows: this.page.rows };
  }

  notePlace() {
    const place = this.place();
    if (this.leaving || JSON.stringify(place) === JSON.stringify(history.state?.place)) return;
    history.replaceState({ ...history.state, place }, "");
  }

  noteSoon() {
    clearTimeout(this.timer);
    this.timer = setTimeout(() => this.notePlace(), SETTLE_MILLISECONDS);
  }

  restore({ scroll, focus, open }) {
    sections().forEach((details, index) => (details.open = open[index]));
    scrollTo(0, scroll);
    nodeAt(focus)?.focus({ preventScroll: true });
  }
}
