// Describes elements, and brings the page in line with a description, so that focus and scrolling survive.
// A string only ever becomes a text node. Nothing here parses markup.

const SVG = new Set(["svg", "path", "circle"]);
const PROPERTIES = new Set(["value", "checked"]);

/**
 * h("a.button", {href}, "Open"). Besides attributes and on... handlers, it takes `key`, which identifies an
 * element among its siblings, `style`, an object, and `after`, which gets the element after each drawing.
 */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const first = rest[0];
  const props = first?.constructor === Object && !first.tag ? { ...rest.shift() } : {};
  props.class = [...classes, props.class].filter(Boolean).join(" ") || null;
  return { tag: tag || "div", props, children: flatten(rest) };
}

/** What is left out keeps its place as empty text, so that its siblings keep their elements. */
function flatten(children) {
  return children
    .flat(Infinity)
    .map((child) => (child?.tag ? child : child || child === 0 ? String(child) : ""));
}

export function patch(parent, children) {
  const keyed = new Map();
  const unkeyed = [];
  for (const node of parent.childNodes) {
    const key = node.drawn?.props?.key;
    if (key === undefined || keyed.has(key)) unkeyed.push(node);
    else keyed.set(key, node);
  }
  let next = 0;
  const nodes = flatten(children).map((child) => {
    const key = child.props?.key;
    const old = key === undefined ? unkeyed[next++] : keyed.get(key);
    keyed.delete(key);
    return [old && old.drawn?.tag === child.tag ? old : create(child), child];
  });
  const kept = new Set(nodes.map(([node]) => node));
  for (const node of [...parent.childNodes]) if (!kept.has(node)) node.remove();
  let place = parent.firstChild;
  for (const [node, child] of nodes) {
    if (node === place) place = place.nextSibling;
    else parent.insertBefore(node, place);
    update(node, child);
  }
}

function create({ tag }) {
  if (!tag) return document.createTextNode("");
  return SVG.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
}

function update(node, child) {
  const old = node.drawn;
  if (old === child) return;
  node.drawn = child;
  if (!child.tag) {
    node.data = child;
    return;
  }
  // A select can take a value only once it has the option.
  patch(node, child.children);
  const before = old?.props ?? {};
  for (const name of Object.keys({ ...before, ...child.props })) {
    if (before[name] !== child.props[name]) set(node, name, child.props[name], before[name]);
  }
  child.props.after?.(node);
}

function set(node, name, value, before) {
  if (name === "key" || name === "after") return;
  if (name === "style") {
    for (const key of Object.keys({ ...before, ...value })) node.style.setProperty(key, value?.[key] ?? "");
  } else if (name.startsWith("on")) node[name] = value ?? null;
  else if (PROPERTIES.has(name)) {
    if (node[name] !== (value ?? "")) node[name] = value ?? "";
  } else if (value === false || value == null) node.removeAttribute(name);
  else node.setAttribute(name, value === true ? "" : value);
}

let draw = () => {};
let isDue = false;

export function drawWith(drawing) {
  draw = drawing;
  draw();
}

export function redraw() {
  if (isDue) return;
  isDue = true;
  queueMicrotask(() => {
    isDue = false;
    draw();
  });
}

/** A function of one object that is worked out once for each. */
export function once(compute) {
  const known = new WeakMap();
  return (object) => known.get(object) ?? known.set(object, compute(object)).get(object);
}
