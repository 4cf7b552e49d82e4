// The list of cases. It builds only the rows that it shows.

const ROWS_AT_A_TIME = 50;

class CaseList {
  constructor(run) {
    this.run = run;
    this.list = byId("list");
    byId("more").onclick = () => this.extend(this.rows + ROWS_AT_A_TIME)[0].focus();
  }

  get rows() {
    return this.list.children.length;
  }

  // Under the same filters the rows stay as they are, and so does the focus.
  show(filters, rows = ROWS_AT_A_TIME) {
    if (JSON.stringify(filters) !== JSON.stringify(this.filters)) {
      this.filters = filters;
      this.matches = select(this.run, filters);
      this.list.replaceChildren();
      const unknown = filters.map((filter) => whyUnknown(this.run, filter)).filter(Boolean);
      const found = `${number(this.matches.length)} of ${cases(this.run.records.length)}`;
      const advice = this.matches.length || !filters.length ? "" : " No case matches every filter.";
      byId("shown").replaceChildren(`${found}.`, unknown.length ? span("note", unknown.join(" ")) : advice);
    }
    this.extend(rows);
  }

  extend(rows) {
    const added = this.matches.slice(this.rows, rows).map((record) => this.row(record));
    this.list.append(...added);
    byId("more").hidden = this.rows === this.matches.length;
    return added;
  }

  row(record) {
    const { run } = this;
    const outcome = run.outcomes.get(record.outcome);
    const settings = [...run.given(record)].map(([name, value]) => run.setting(name, value));
    const clauses = [...record.broken, ...record.excused].map((id) => run.clause(id));
    const href = writeAddress({ ...START, filters: this.filters, case: record.id, on: record.device });
    return element(
      "a",
      { className: "line", href },
      mark(outcome),
      span(
        "what",
        span("", element("b", {}, record.layer), " ", settings.join(" · ") || "Every option at its default"),
        clauses.length && span("quiet", "Breaks: ", ...joined(clauses, "; ")),
        span("quiet", record.reason || record.message.split("\n")[0].slice(0, 200)),
        record.reduced && span("quiet", "The rest of it ran as a reduced case."),
        span("quiet", caseId(record.id)),
      ),
      span("tally", `${outcome.word} on ${run.devices.get(record.device)}`),
    );
  }
}
