// Small pieces of the page. Strings become text nodes, so nothing that a subject wrote is parsed as markup.

const byId = (id) => document.getElementById(id);
const number = (n) => n.toLocaleString("en");
const cases = (n) => `${number(n)} ${n === 1 ? "case" : "cases"}`;

// Children that are empty or false are left out.
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

const span = (className, ...children) => element("span", { className }, ...children);
const mark = ({ tone, sign }) => element("span", { className: tone, ariaHidden: "true" }, sign);
const joined = (nodes, separator) => nodes.flatMap((node, index) => (index ? [separator, node] : [node]));

// Our own words, in which backticks mark code.
function prose(text) {
  return text.split("`").map((part, index) => (index % 2 ? element("code", {}, part) : part));
}

const plain = (text) => text.replaceAll("`", "");

// An id or a command. A line may break at a space or after a colon, but not at a dash.
function unbroken(text) {
  return text.match(/ |[^ :]*:|[^ :]+/g)?.map((piece) => (piece === " " ? piece : span("", piece))) ?? [];
}

const caseId = (id) => element("code", { className: "unbroken" }, ...unbroken(id));

function definitions(pairs) {
  const shown = pairs.filter(([, ...values]) => values.some(Boolean));
  const entry = ([term, ...values]) => [element("dt", {}, term), element("dd", {}, ...values)];
  return element("dl", {}, ...shown.flatMap(entry));
}
