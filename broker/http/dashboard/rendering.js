// DOM construction and number formatting. Strings become only text nodes or attribute values,
// never markup.

function initElement(element, { style, ...attributes }, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  Object.assign(element.style, style);
  element.append(...children);
  return element;
}

export const createHtml = (tag, attributes, ...children) =>
  initElement(document.createElement(tag), attributes, children);

export const createSvg = (tag, attributes, ...children) =>
  initElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const createMutedText = (text) => createHtml("span", { class: "muted" }, text);
export const createChip = (kind, text = kind) => createHtml("span", { class: `chip ${kind}` }, text);
export const getElement = (id) => document.getElementById(id);

// Replaces only the nodes that differ, which preserves clicks, focus and selections.
export function updateChildren(parent, children) {
  children.forEach((child, index) => {
    const current = parent.childNodes[index];
    if (!current) parent.append(child);
    else if (!current.cloneNode().isEqualNode(child.cloneNode())) current.replaceWith(child);
    else if (!current.isEqualNode(child)) updateChildren(current, [...child.childNodes]);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

export const sumValues = (object) => Object.values(object).reduce((sum, value) => sum + value, 0);
export const formatPercent = (fraction) => `${(100 * fraction).toFixed(2)}%`;
export const formatCount = (count) => count.toLocaleString("en");

export function formatNumber(value) {
  const magnitude = Math.abs(value);
  const usesExponent = magnitude >= 1e6 || (magnitude > 0 && magnitude < 1e-3);
  return usesExponent ? value.toExponential(1) : String(Number(value.toPrecision(4)));
}

export function formatDuration(seconds) {
  const units = [["d", 86400], ["h", 3600], ["min", 60], ["s", 1]];
  const [unit, unitSeconds] = units.find(([, minimum]) => seconds >= minimum) ?? ["ms", 1e-3];
  return `${Number((seconds / unitSeconds).toPrecision(3))} ${unit}`;
}

// Returns at most maxIntervals + 1 axis ticks in [min, max], 1, 2 or 5 times a power of 10 apart.
export function computeTicks(min, max, maxIntervals) {
  const minStep = (max - min) / maxIntervals;
  const power = 10 ** Math.floor(Math.log10(minStep));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= minStep);
  const firstIndex = Math.ceil(min / step);
  const length = Math.min(Math.floor(max / step) - firstIndex + 1, maxIntervals + 1);
  return Array.from({ length }, (_, index) => (firstIndex + index) * step);
}
