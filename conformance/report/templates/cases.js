// The list of cases. The state of the filters and the open case lives in the address, so each has a link.
"use strict";

const PAGE = 50;
const FILTERS = ["q", "outcome", "layer", "clause", "device", "cause"];
const MARKS = { pass: ["good", "✓"], known: ["warn", "!"], unsupported: ["quiet", "–"], skipped: ["quiet", "–"] };
const byId = (id) => document.getElementById(id);
const percent = (share) => (share > 10 ? "over 1,000%" : `${Math.round(share * 100)}%`);
const quote = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'"'"'`)}'`);

// Children that are strings become text nodes, so nothing that a subject wrote is parsed as markup.
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

async function unpack(text) {
  const binary = atob(text);
  const bytes = new Uint8Array(binary.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = binary.charCodeAt(i);
  const stream = new Response(bytes).body.pipeThrough(new DecompressionStream("gzip"));
  const data = await new Response(stream).json();
  data.records = data.rows.map((row) => {
    const [id, device, outcome, layer, checked, broken, cause, message, tightest, share, evidence, options] =
      row.map((index) => data.pool[index]);
    return { id, device, outcome, layer, checked, broken, cause, message, tightest, share, evidence, options };
  });
  return data;
}

function matcher({ q, outcome, layer, clause, device, cause }) {
  const words = q.toLowerCase().split(/\s+/).filter(Boolean);
  const hasOutcome = (r) =>
    outcome === "broken" ? (clause ? r.broken.includes(clause) : r.cause) : r.outcome === outcome;
  const hasWords = (r) => {
    r.text ??= `${r.id} ${r.device} ${r.broken.join(" ")} ${r.message}`.toLowerCase();
    return words.every((word) => r.text.includes(word));
  };
  return (r) =>
    (!layer || r.layer === layer) &&
    (!device || r.device === device) &&
    (!cause || r.cause === cause) &&
    (!clause || r.broken.includes(clause) || r.checked.includes(clause)) &&
    (!outcome || hasOutcome(r)) &&
    (!words.length || hasWords(r));
}

class CaseList {
  constructor(data) {
    this.data = data;
    this.form = byId("filters");
    this.dialog = byId("case");
    this.fillMenus();
    this.form.oninput = () => this.edited();
    this.form.onsubmit = (event) => event.preventDefault();
    byId("clear").onclick = () => {
      this.setFilters(new URLSearchParams());
      this.edited();
    };
    byId("more").onclick = () => this.extend()?.focus();
    this.dialog.onclose = () => new URLSearchParams(location.hash.slice(1)).has("case") && this.remember();
    addEventListener("hashchange", () => this.follow());
    this.refresh();
    this.follow();
  }

  fillMenus() {
    const { records, titles } = this.data;
    const distinct = (key) => [...new Set(records.map((record) => record[key]))];
    const menus = {
      outcome: ["broken", ...distinct("outcome")],
      layer: distinct("layer").sort(),
      device: distinct("device").sort(),
      clause: [...new Set([...Object.keys(titles), ...distinct("checked").flat(), ...distinct("broken").flat()])],
    };
    for (const [name, values] of Object.entries(menus)) {
      for (const value of values) this.form.elements[name].add(new Option(value, value));
    }
  }

  filters() {
    return Object.fromEntries(FILTERS.map((name) => [name, this.form.elements[name].value]));
  }

  setFilters(wanted) {
    for (const name of FILTERS) this.form.elements[name].value = wanted.get(name) ?? "";
  }

  remember() {
    const state = new URLSearchParams(Object.entries(this.filters()).filter(([, value]) => value));
    history.replaceState(null, "", `#${String(state) || "cases"}`);
  }

  edited() {
    this.remember();
    this.refresh();
  }

  follow() {
    const wanted = new URLSearchParams(location.hash.slice(1));
    if (wanted.has("case")) return this.open(wanted.get("case"), wanted.get("on"));
    this.dialog.close();
    if (!FILTERS.some((name) => wanted.has(name))) return;
    const current = this.filters();
    if (FILTERS.some((name) => current[name] !== (wanted.get(name) ?? ""))) {
      this.setFilters(wanted);
      this.refresh();
    }
    byId("cases").focus({ preventScroll: true });
    byId("cases").scrollIntoView();
  }

  refresh() {
    this.matches = this.data.records.filter(matcher(this.filters()));
    byId("list").replaceChildren();
    this.extend();
  }

  // Adds a page of rows, and returns the first of them.
  extend() {
    const list = byId("list");
    const rows = this.matches.slice(list.children.length, list.children.length + PAGE).map((r) => this.row(r));
    list.append(...rows);
    const [found, all] = [this.matches, this.data.records].map((some) => some.length.toLocaleString("en"));
    byId("shown").textContent = `${found} of ${all} cases${this.filters().cause ? ", from one cause" : ""}`;
    byId("more").hidden = list.children.length === this.matches.length;
    return rows[0];
  }

  deviceName(record) {
    return record.device + (this.data.simulated.includes(record.device) ? " (simulated)" : "");
  }

  row(record) {
    const [tone, sign] = MARKS[record.outcome] ?? ["bad", "✕"];
    const summary = [record.broken.join(", "), record.message.split("\n")[0].slice(0, 200)].filter(Boolean);
    return element(
      "a",
      { className: "line", href: `#${new URLSearchParams({ case: record.id, on: record.device })}` },
      element("span", { className: tone, ariaHidden: "true" }, sign),
      element(
        "span",
        { className: "what" },
        element("code", {}, record.id),
        element("span", { className: "quiet" }, summary.join(" · ")),
      ),
      element("span", { className: "tally" }, `${record.outcome} · ${this.deviceName(record)}`),
    );
  }

  open(id, device) {
    const record = this.data.records.find((r) => r.id === id && (!device || r.device === device));
    byId("case-title").textContent = id;
    byId("case-body").replaceChildren(...(record ? this.describe(record) : ["This run has no such case."]));
    if (!this.dialog.open) this.dialog.showModal();
    showFirstWrongStep(this.dialog);
  }

  describe(record) {
    const named = (clause) => element("div", {}, `${clause} ${this.data.titles[clause] ?? ""}`);
    const kept = record.checked.filter((clause) => !record.broken.includes(clause));
    const facts = [
      ["Outcome", record.outcome],
      ["Device", this.deviceName(record)],
      ["Broken", record.broken.length && element("b", {}, ...record.broken.map(named))],
      ["Kept", kept.join(", ")],
      ["Tightest bound", record.share !== null && `${percent(record.share)} used, for ${record.tightest}`],
      ["Cause", byId(record.cause) && element("a", { href: `#${record.cause}` }, "See its entry")],
    ].filter(([, value]) => value);
    const list = element("dl", {}, ...facts.flatMap(([term, value]) => [element("dt", {}, term), element("dd", {}, value)]));
    // The evidence is markup from our own template, which escaped the subject's text.
    if (record.evidence) return [list, element("div", { innerHTML: record.evidence })];
    const command = `${this.data.command} ${quote(record.id)} ${record.options}`;
    const copy = element("button", { type: "button", className: "copy" }, "Copy");
    return [
      list,
      element("div", { className: "command" }, element("code", {}, command), copy),
      record.message && element("pre", {}, record.message),
    ];
  }
}

function showFirstWrongStep(root) {
  for (const table of root.querySelectorAll(".steps")) {
    const row = table.querySelector(".wrong");
    if (row) table.scrollTop = row.offsetTop - table.clientHeight / 2;
  }
}

function openLinkedCause() {
  const cause = location.hash.startsWith("#cause-") && byId(location.hash.slice(1));
  if (!cause) return;
  byId("case")?.close();
  cause.open = true;
  cause.querySelector("summary").focus({ preventScroll: true });
  cause.scrollIntoView();
}

async function copyCommand({ target }) {
  if (!target.matches("button.copy")) return;
  const command = target.previousElementSibling;
  try {
    await navigator.clipboard.writeText(command.textContent);
    target.textContent = "Copied";
  } catch {
    // A page served over plain HTTP has no clipboard.
    getSelection().selectAllChildren(command);
    target.textContent = "Selected";
  }
}

addEventListener("click", copyCommand);
addEventListener("toggle", ({ target }) => showFirstWrongStep(target), true);
addEventListener("hashchange", openLinkedCause);
openLinkedCause();
if (byId("records")) {
  unpack(byId("records").textContent)
    .then((data) => new CaseList(data))
    .catch((error) => (byId("shown").textContent = `This browser could not unpack the cases: ${error}`));
}
