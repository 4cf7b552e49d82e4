// One case: what happened, the commands that repeat it, its whole configuration, and each clause that it checked.

class CaseDialog {
  constructor(run, closed) {
    this.run = run;
    this.dialog = byId("case");
    // The event comes late, and by then Forward may have opened the dialog again.
    this.dialog.addEventListener("close", () => this.dialog.open || closed());
    // Only the backdrop is the dialog itself: its content covers the rest.
    this.dialog.addEventListener("click", ({ target }) => target === this.dialog && this.dialog.close());
  }

  show(view) {
    if (!view.case) return this.dialog.close();
    const runs = this.run.records.filter((record) => record.id === view.case);
    const record = runs.sort(worstFirst).find((one) => !view.on || one.device === view.on);
    const others = runs.filter((one) => one !== record);
    byId("case-id").replaceChildren(caseId(view.case));
    byId("case-title").replaceChildren(...(record ? this.title(record) : ["No such case"]));
    const parts = record ? this.describe(record, others, view.bound) : this.absent(view, others);
    byId("case-body").replaceChildren(...parts.filter(Boolean));
    if (!this.dialog.open) this.dialog.showModal();
    this.dialog.querySelector("button").focus();
    this.dialog.scrollTop = 0;
    showWrongStep(this.dialog);
  }

  title(record) {
    const outcome = this.run.outcomes.get(record.outcome);
    return [mark(outcome), ` ${record.layer}: ${outcome.word} on ${this.run.devices.get(record.device)}`];
  }

  absent(view, others) {
    const words = others.length ? `This case did not run on “${view.on}”.` : "This run has no such case.";
    return [element("p", { className: "note" }, words), definitions([this.elsewhere(others)])];
  }

  elsewhere(others) {
    const link = ({ id, device, outcome }) =>
      element(
        "a",
        { href: writeAddress({ ...START, case: id, on: device }) },
        `${this.run.outcomes.get(outcome).word} on ${this.run.devices.get(device)}`,
      );
    return ["Other devices", ...joined(others.map(link), ", ")];
  }

  // A case that needs an option which the subject lacks is run again without it, as a reduced case.
  reductions(record) {
    const link = (id) => element("a", { href: writeAddress({ ...START, case: id }) }, caseId(id));
    const lacking = record.lacks.map(readOption).filter(([name]) => this.run.options.has(name));
    const originals = new Set(this.run.records.filter((one) => one.reduced === record.id).map((one) => one.id));
    return [
      ["The subject lacks", ...lacking.map((option) => element("div", {}, this.run.setting(...option)))],
      ["Checked without it as", record.reduced && link(record.reduced)],
      ["Reduced from", ...[...originals].map((id) => element("div", {}, link(id)))],
    ];
  }

  describe(record, others, bound) {
    const { run } = this;
    const heading = (text) => element("h3", {}, text);
    const lines = (ids) => ids.map((id) => element("div", {}, run.clause(id)));
    const cause = byId(record.cause) && element("a", { href: `#${record.cause}` }, run.causes.get(record.cause));
    const [given, defaults] = [[...run.given(record).keys()], run.defaults(record)];
    return [
      bound && this.boundUsed(record, bound),
      definitions([
        ["Outcome", run.outcomes.get(record.outcome).meaning],
        ["Breaks", ...lines(record.broken)],
        ["Breaks, as expected", ...lines(record.excused)],
        ["Cause", cause],
        ["Not checked because", record.reason],
        ...this.reductions(record),
        this.elsewhere(others),
      ]),
      // The evidence is markup from our own template, which escaped the subject's text.
      record.evidence && element("div", { innerHTML: record.evidence }),
      !record.evidence && record.message !== record.reason && element("pre", { tabIndex: 0 }, record.message),
      this.command("repeat", record),
      record.explain.length && this.command("explain", record),
      ...(given.length ? [heading("Options that this case sets"), this.settings(record, given)] : []),
      ...(record.checked.length ? [heading("Clauses that it checked"), this.checked(record, bound)] : []),
      ...(defaults.length ? [heading("Options at their defaults"), this.settings(record, defaults)] : []),
    ];
  }

  boundUsed(record, clause) {
    const share = record.shares[record.checked.indexOf(clause)];
    const words = share
      ? ["This case used ", element("b", {}, share), " of the bound for: ", this.run.clause(clause)]
      : [`This case has no bound for “${clause}”.`];
    return element("p", { className: share ? "note chosen" : "note" }, ...words);
  }

  command(name, record) {
    const block = byId(`${name}-template`).content.firstElementChild.cloneNode(true);
    block.querySelector("code").append(...unbroken(record[name].join(record.quoted || record.id)));
    return block;
  }

  // Each value leads to the cases that share it.
  settings(record, names) {
    const row = (name) => {
      const value = this.run.value(record, name);
      const href = writeAddress({ ...START, filters: [["with", `${name}-${value}`]] });
      const { title, about } = this.run.options.get(name);
      const meaning = this.run.meaning(name, value);
      return [
        span("", ...prose(title)),
        element("a", { href }, this.run.valueInWords(value)),
        meaning && span("", " – ", ...prose(meaning)),
        about && element("div", { className: "quiet" }, ...prose(about)),
      ];
    };
    return Object.assign(definitions(names.map(row)), { className: "settings" });
  }

  checked(record, bound) {
    const row = (id, index) => {
      const state = record.broken.includes(id) ? "fail" : record.excused.includes(id) ? "known" : "pass";
      const [outcome, share] = [this.run.outcomes.get(state), record.shares[index]];
      const holds = share ? `holds, with ${share} of the bound` : "holds";
      return element(
        "li",
        { className: id === bound ? "line chosen" : "line" },
        mark(outcome),
        span("what", this.run.clause(id)),
        span("tally", { pass: holds, fail: "broken", known: outcome.word }[state]),
      );
    };
    return element("ul", { className: "checked" }, ...record.checked.map(row));
  }
}
