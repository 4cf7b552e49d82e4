// A view of the page, and the address that spells it: `#layer=Linear&with=dtype-bf16&case=Linear:fused`.
//
// `filters` are pairs of a name and a value. `at` is the id of a section or a cause, and alone is spelt `#id`.
// `case`, `on` and `bound` are the open case, its device, and the clause whose figure is to be shown.

const NO_CASE = { case: "", on: "", bound: "" };
const START = { filters: [], at: "", ...NO_CASE };
const PLACES = ["at", ...Object.keys(NO_CASE)];

function readAddress(hash) {
  const text = hash.replace(/^#/, "");
  // Ids have plus signs, which a form's encoding would turn into spaces.
  const pairs = [...new URLSearchParams((text.includes("=") ? text : `at=${text}`).replaceAll("+", "%2B"))];
  const given = pairs.filter(([, value]) => value);
  return {
    ...START,
    ...Object.fromEntries(given.filter(([name]) => PLACES.includes(name))),
    filters: given.filter(([name]) => !PLACES.includes(name)),
  };
}

function writeAddress(view) {
  const encode = (text) => encodeURIComponent(text).replaceAll("%3A", ":").replaceAll("%2B", "+");
  const pairs = [...view.filters, ...PLACES.map((name) => [name, view[name]])].filter(([, value]) => value);
  if (!view.filters.length && !view.case) return `#${encode(view.at)}`;
  return `#${pairs.map((pair) => pair.map(encode).join("=")).join("&")}`;
}

// A link to a case or a section keeps the filters. A link that has filters replaces them.
function followed(view, link) {
  if (link.filters.length && !link.case) return link;
  return { ...link, filters: view.filters, at: link.at || view.at };
}
