// Elements are built from nodes and never from markup, so a model's output is only ever text.

const CONTROLS = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  const shown = children.flat(Infinity).filter((child) => child !== null && child !== false && child !== "");
  node.append(...shown.map((child) => (child instanceof Node ? child : String(child).replace(CONTROLS, "\ufffd"))));
  return node;
}

export const el = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
export const $ = (id) => document.getElementById(id);
export const put = (id, ...children) => $(id).replaceChildren(...el("div", {}, children).childNodes);

export function number(value) {
  const size = Math.abs(value);
  return size && (size < 0.001 || size >= 1e6) ? value.toExponential(1) : String(Number(value.toPrecision(3)));
}
