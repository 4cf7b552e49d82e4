// Puts the parts of a run's page together, and shows the view that the address names.

class Page {
  constructor(run) {
    this.history = new PageHistory(this);
    const edited = (filters, step) => this.history.go({ ...START, filters, at: filters.length ? "" : "cases" }, step);
    this.form = new FilterForm(run, edited, () => this.history.endStep());
    this.list = new CaseList(run);
    this.dialog = new CaseDialog(run, () => this.history.closeCase());
    for (const cause of document.querySelectorAll(".cause")) {
      cause.querySelector("summary").onclick = () => this.aboutToToggle(cause);
    }
    this.history.follow();
  }

  get rows() {
    return this.list.rows;
  }

  show(view, rows) {
    this.form.show(view.filters);
    this.list.show(view.filters, rows);
    this.dialog.show(view);
    byId("lost").hidden = !view.at || Boolean(byId(view.at));
    byId("lost").textContent = `This report has no part called “${view.at}”. The link may be for another run.`;
  }

  // Brings a view that the reader has not seen before into sight.
  arrive(view) {
    const id = view.at || (view.filters.length ? "cases" : "");
    if (!id) return scrollTo(0, 0);
    const target = byId(id) ?? byId("lost");
    if (target.matches("details")) target.open = true;
    const stop = target.querySelector(":scope > summary") ?? Object.assign(target, { tabIndex: -1 });
    if (!view.case) stop.focus({ preventScroll: true });
    target.scrollIntoView();
  }

  aboutToToggle(cause) {
    if (!cause.open) this.history.amend({ at: cause.id });
    else if (this.history.view.at === cause.id) this.history.amend({ at: "failures" });
  }
}

// The browser makes its own jump to the address's fragment, which takes the focus, in the frame after `load`.
const settled = new Promise((resolve) => addEventListener("load", () => requestAnimationFrame(() => setTimeout(resolve))));

Promise.all([unpack(byId("records").textContent), settled])
  .then(([run]) => new Page(run))
  .catch((error) => (byId("shown").textContent = `This browser could not list the cases: ${error}`));
