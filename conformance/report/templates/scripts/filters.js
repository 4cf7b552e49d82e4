// Which cases a view's filters select, and in which order.

const ANY_FAILURE = "broken";
const worstFirst = (a, b) => a.rank - b.rank;
const firstValue = (filters, name) => filters.find(([key]) => key === name)?.[1] ?? "";

// Why a filter can select nothing in this run, or "" if the run knows its name and its value.
function whyUnknown(run, [name, value]) {
  const lacks = (known, noun) => (known ? "" : `This run has no ${noun} “${value}”.`);
  switch (name) {
    case "q":
      return "";
    case "outcome":
      return value === ANY_FAILURE || run.outcomes.has(value) ? "" : `There is no outcome “${value}”.`;
    case "layer":
      return lacks(run.layers.has(value), name);
    case "clause":
      return lacks(run.clauses.has(value), name);
    case "device":
      return lacks(run.devices.has(value), name);
    case "cause":
      return lacks(run.causes.has(value), name);
    case "feature":
    case "gap":
      return run.features.has(value) ? "" : `There is no feature “${value}”.`;
    case "reason":
      return lacks(run.records.some((record) => record.reason === value), name);
    case "with": {
      const [option, wanted] = readOption(value);
      if (!run.options.has(option)) return `No case in this run has an option “${option}”.`;
      const known = run.options.get(option).meanings.has(wanted);
      return known ? "" : `No case in this run has “${wanted}” for the option “${option}”.`;
    }
    default:
      return `There is no filter “${name}”.`;
  }
}

// With a clause, a failure is one of that clause, so that a cell of the table lists the cases that it counts.
function hasOutcome(run, outcome, clause) {
  if (outcome === ANY_FAILURE) {
    return (record) => (clause ? record.broken.includes(clause) : run.outcomes.get(record.outcome).failure);
  }
  if (outcome === "known" && clause) return (record) => record.excused.includes(clause);
  return (record) => record.outcome === outcome;
}

function hasOption(run, [name, value]) {
  return (record) => run.value(record, name) === value || run.values(record, name).includes(value);
}

// An id leaves out the defaults, so a word also finds the cases that have it as a default. A bare value
// belongs to the first option that takes it: `fp32` is a dtype, though it is also `main_grad`'s default.
function defaultCalled(run, word) {
  const options = [...run.options];
  const takes = ([, option]) => [...option.meanings.keys()].some((value) => value.toLowerCase() === word);
  const owner = options.find(takes);
  const named = options.find(([name, option]) => `${name}-${option.default}`.toLowerCase() === word);
  const [name, option] = named ?? (owner?.[1].default.toLowerCase() === word ? owner : []);
  return name && [name, option.default];
}

function searchText(run, record) {
  const options = [...run.given(record).keys()].map((name) => run.options.get(name).keywords);
  const clauses = [...record.broken, ...record.excused].map((id) => `${id} ${run.clauses.get(id)}`);
  return [record.id, record.device, record.message, record.reason, ...options, ...clauses].join(" ").toLowerCase();
}

function hasWord(run, word) {
  const setting = defaultCalled(run, word);
  const hasDefault = setting ? hasOption(run, setting) : () => false;
  return (record) => hasDefault(record) || (record.text ??= searchText(run, record)).includes(word);
}

function testsOf(run, [name, value], filters) {
  switch (name) {
    case "q":
      return value.toLowerCase().split(/\s+/).filter(Boolean).map((word) => hasWord(run, word));
    case "outcome":
      return [hasOutcome(run, value, firstValue(filters, "clause"))];
    case "clause":
      return [(record) => [record.checked, record.broken, record.excused].some((ids) => ids.includes(value))];
    case "feature":
      return [(record) => record.features.includes(value)];
    case "gap":
      return [(record) => record.gaps.includes(value)];
    case "with":
      return [hasOption(run, readOption(value))];
    default:
      return [(record) => record[name] === value];
  }
}

// The smallest case comes first. Unless an outcome is chosen, failures come before the rest.
function select(run, filters) {
  if (filters.some((filter) => whyUnknown(run, filter))) return [];
  const tests = filters.flatMap((filter) => testsOf(run, filter, filters));
  const found = run.records.filter((record) => tests.every((test) => test(record)));
  return firstValue(filters, "outcome") ? found : found.sort(worstFirst);
}
