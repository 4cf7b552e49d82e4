// The controls above the list of cases. They show a view's filters, and report each edit.

const CONTROLS = ["q", "outcome", "layer", "feature", "clause", "device"];
const inOrder = new Intl.Collator("en", { numeric: true }).compare;

class FilterForm {
  constructor(run, edited, typingEnded) {
    this.run = run;
    this.edited = edited;
    const form = byId("filters");
    this.controls = form.elements;
    this.fillMenus();
    form.onsubmit = (event) => event.preventDefault();
    form.oninput = ({ target }) => this.changed(target);
    this.controls.q.onchange = typingEnded;
    byId("clear").onclick = () => edited([]);
  }

  fillMenus() {
    const { outcomes, layers, features, clauses, devices, options, records } = this.run;
    const counts = tally(records.map((record) => record.outcome));
    const seen = [...outcomes].filter(([name]) => counts.has(name));
    const menus = {
      outcome: [[ANY_FAILURE, "any failure"], ...seen.map(([name, { word }]) => [name, word])],
      layer: [...layers.keys()].map((layer) => [layer, layer]),
      feature: [...features],
      clause: [...clauses].map(([id, title]) => [id, `${plain(title)} (${id})`]),
      device: [...devices],
      option: [...options].map(([name, { title }]) => [name, `${plain(title)} (${name})`]),
    };
    menus.option.sort((a, b) => inOrder(a[1], b[1]));
    for (const [name, entries] of Object.entries(menus)) {
      this.controls[name].append(...entries.map(([value, label]) => new Option(label, value)));
    }
  }

  changed({ name, value }) {
    if (name === "option") return this.showValues();
    if (name === "value") {
      const option = this.controls.option.value;
      return this.edited([...this.without(option), ...(value ? [["with", `${option}-${value}`]] : [])]);
    }
    const others = this.filters.filter(([key]) => key !== name);
    this.edited([...others, ...(value ? [[name, value]] : [])], name === "q" ? "typing" : "");
  }

  without(option) {
    return this.filters.filter(([name, value]) => name !== "with" || readOption(value)[0] !== option);
  }

  show(filters) {
    this.filters = filters;
    for (const name of CONTROLS) {
      const value = firstValue(filters, name);
      // Writing to the search box would end a composition of the input method.
      if (name !== "q" || this.controls.q.value !== value) this.controls[name].value = value;
    }
    const options = filters.filter(([name]) => name === "with").map(([, value]) => readOption(value)[0]);
    if (options.length && !options.includes(this.controls.option.value)) {
      this.controls.option.value = options.findLast((name) => this.run.options.has(name)) ?? "";
    }
    this.showValues();
    byId("chosen").replaceChildren(...filters.filter((one) => !this.hasControl(one)).map((one) => this.chip(one)));
  }

  // Each value of the chosen option, with the number of cases that choosing it would list.
  showValues() {
    const [name, menu] = [this.controls.option.value, this.controls.value];
    menu.length = 1;
    menu.disabled = !name;
    if (!name) return;
    const others = this.without(name);
    const counts = tally(select(this.run, others).flatMap((record) => [...new Set(this.run.values(record, name))]));
    const chosen = this.filters.filter((filter) => !others.includes(filter)).map(([, v]) => readOption(v)[1]);
    const values = [...new Set([...counts.keys(), ...chosen])].sort(inOrder);
    for (const value of values) {
      const usual = value === this.run.options.get(name).default ? ", the default" : "";
      const count = counts.has(value) ? ` (${number(counts.get(value))})` : "";
      menu.add(new Option(this.run.valueInWords(value) + usual + count, value));
    }
    menu.value = chosen[0] ?? "";
  }

  hasControl(filter) {
    const [name, value] = filter;
    const isFirst = this.filters.find(([key]) => key === name) === filter;
    return CONTROLS.includes(name) && isFirst && this.controls[name].value === value;
  }

  // A filter that no menu shows in full, as a button that removes it.
  chip(filter) {
    const words = this.inWords(filter);
    const onclick = () => {
      byId("clear").focus(); // the chip is about to go
      this.edited(this.filters.filter((other) => other !== filter));
    };
    const properties = { type: "button", className: "chip", ariaLabel: `Remove the filter ${words}`, onclick };
    return element("button", properties, words, span("quiet", " ✕"));
  }

  inWords([name, value]) {
    if (whyUnknown(this.run, [name, value])) return `${name}: ${value}`;
    if (name === "with") return this.run.setting(...readOption(value));
    if (name === "gap") return `Not checked: ${value}`;
    if (name === "reason") return `Because: ${value}`;
    if (name === "cause") return `Cause: ${this.run.causes.get(value)}`;
    if (name === "clause") return `Clause: ${plain(this.run.clauses.get(value))} (${value})`;
    return `${name}: ${name === "outcome" ? (this.run.outcomes.get(value)?.word ?? value) : value}`;
  }
}

function tally(values) {
  const counts = new Map();
  for (const value of values) counts.set(value, (counts.get(value) ?? 0) + 1);
  return counts;
}
