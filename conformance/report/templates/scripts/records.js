// The run's records, as case_table.py packed them, and the options of each case.

async function unpack(text) {
  const binary = atob(text);
  const bytes = new Uint8Array(binary.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = binary.charCodeAt(i);
  const stream = new Response(bytes).body.pipeThrough(new DecompressionStream("gzip"));
  return new Run(await new Response(stream).json());
}

// `dtype-fp16` is ["dtype", "fp16"], and a switch such as `fused` is ["fused", "true"].
function readOption(part) {
  const dash = part.indexOf("-");
  return dash < 0 ? [part, "true"] : [part.slice(0, dash), part.slice(dash + 1)];
}

class Run {
  constructor({ length, columns, outcomes, clauses, devices, causes, features, layers, options }) {
    this.records = Array.from({ length }, () => ({}));
    for (const [field, pool, indices] of columns) {
      indices.forEach((index, row) => (this.records[row][field] = pool[index]));
    }
    this.outcomes = new Map(outcomes);
    for (const record of this.records) record.rank = this.outcomes.get(record.outcome).rank;
    this.clauses = new Map(clauses);
    this.devices = new Map(devices);
    this.causes = new Map(causes);
    this.features = new Map(features);
    this.layers = new Map(layers.map(([layer, names]) => [layer, new Set(names)]));
    this.options = new Map(options.map(([name, one]) => [name, { ...one, meanings: new Map(one.meanings) }]));
  }

  // The options that the case's id spells.
  given(record) {
    return (record.given ??= new Map(record.id.split(":").slice(1).map(readOption)));
  }

  // Undefined where the case's layer has no such option.
  value(record, name) {
    const applies = this.layers.get(record.layer).has(name);
    return this.given(record).get(name) ?? (applies ? this.options.get(name).default : undefined);
  }

  // An option such as `frozen` has several values at once.
  values(record, name) {
    const value = this.value(record, name);
    if (value === undefined) return [];
    return this.options.get(name).several ? value.split("+") : [value];
  }

  defaults(record) {
    return [...this.layers.get(record.layer)].filter((name) => !this.given(record).has(name));
  }

  meaning(name, value) {
    return this.options.get(name).meanings.get(value) ?? "";
  }

  valueInWords(value) {
    if (value === "true") return "yes";
    return value === "false" ? "no" : value.replaceAll("+", ", ");
  }

  setting(name, value) {
    return `${plain(this.options.get(name).title)}: ${this.valueInWords(value)}`;
  }

  clause(id) {
    return span("clause", ...prose(this.clauses.get(id)), " ", span("id", id));
  }
}
