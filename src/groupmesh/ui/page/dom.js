// Elements are built from nodes and never from markup, so a model's output is only ever text.

const CONTROLS = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;
const FOCUSABLE = "a, button, input, select, summary, [tabindex]";
const FOLDED_CHARACTERS = 1200, FOLDED_LINES = 20;

const isShown = (value) => value !== null && value !== undefined && value !== false && value !== "";
const plain = (value) => String(value).replace(/\r\n?/g, "\n").replace(CONTROLS, "\ufffd");

export function el(tag, attributes, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== null && value !== undefined && value !== false) node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity).filter(isShown)) node.append(child instanceof Node ? child : plain(child));
  return node;
}

export const $ = (id) => document.getElementById(id);
export const quiet = (...children) => el("p", { class: "quiet" }, children);
export const dot = (colour) => el("i", { class: "dot", style: `color: ${colour}` });

// Replaces an element's content, unless it is the same. The keyboard keeps its place.
export function put(target, ...children) {
  const node = target instanceof Node ? target : $(target), fresh = el("div", {}, children);
  if (node.drawn === fresh.innerHTML) return;
  node.drawn = fresh.innerHTML;
  const place = [...node.querySelectorAll(FOCUSABLE)].indexOf(document.activeElement);
  node.replaceChildren(...fresh.childNodes);
  node.querySelectorAll(FOCUSABLE)[place]?.focus({ preventScroll: true });
}

export function options(id, choices, chosen) {
  put(id, choices.map(([value, label]) => el("option", { value }, label)));
  $(id).value = chosen;
}

export function table(headings, rows) {
  const head = el("tr", {}, headings.map((heading) => el("th", { scope: "col" }, heading)));
  const body = rows.map((cells) => el("tr", {}, cells.map((cell) => el("td", { dir: "auto" }, cell))));
  return el("div", { class: "card scrolls" }, el("table", {}, el("thead", {}, head), el("tbody", {}, body)));
}

// Text as it was written. Each line takes its own direction, and a long text begins folded.
export function prose(...children) {
  const text = el("pre", { dir: "auto" }, children);
  if (text.textContent.length < FOLDED_CHARACTERS && text.textContent.split("\n").length < FOLDED_LINES) return text;
  const toggle = el("button", { class: "link", "aria-expanded": "false" }, "Show all");
  text.classList.add("folded");
  toggle.onclick = () => {
    const isOpen = !text.classList.toggle("folded");
    toggle.setAttribute("aria-expanded", isOpen);
    toggle.textContent = isOpen ? "Fold" : "Show all";
  };
  return el("div", {}, text, toggle);
}

export function number(value) {
  if (value === null || value === undefined) return "none";
  const size = Math.abs(value);
  if (size && (size < 1e-4 || size >= 1e9)) return value.toExponential(2);
  return String(Number(size >= 10 ? value.toFixed(2) : value.toPrecision(4)));
}
