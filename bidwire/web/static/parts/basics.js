// The small pieces that every page is made of.

import { colourOf } from "../lib/colours.js";
import { h } from "../lib/dom.js";
import { ago, capital, moment } from "../lib/format.js";
import { go, here, nodeUrl } from "../lib/router.js";

const ICONS = {
  plus: "M8 3v10M3 8h10",
  theme: "M8 2a6 6 0 1 0 0 12A6 6 0 0 0 8 2v12M8 5.5h5.400M8 8h6M8 10.500h5.400",
  download: "M8 2.500v8M4.500 7 8 10.500 11.500 7M3 13.500h10",
  check: "M3 8.500 6.500 12 13 4.500",
  pause: "M5.500 3.500v9M10.500 3.500v9",
  play: "M5 3.500v9l7.500-4.500z",
};

export const icon = (name) =>
  h("svg.icon", { viewBox: "0 0 16 16", "aria-hidden": "true" }, h("path", { d: ICONS[name] }));

/** One of Bidwire's messages, which have commands in backticks. */
export const prose = (text) => text.split("`").map((part, at) => (at % 2 ? h("code", part) : part));

export const state = (name) => h(`span.state.${name}`, capital(name));
export const swatch = (colour) => h("i.swatch", { style: { "--colour": colour } });
export const owner = (name) => h("span.owner", swatch(colourOf(name)), h("bdi", name));
export const nodeLink = (name) => h("a", { href: nodeUrl(name) }, h("bdi", name));
export const when = (time) => h("time", { datetime: time, title: moment(time) }, ago(time));
export const none = () => h("span.faint", "–");

export const heading = (title, about, ...actions) =>
  h(".heading", h(".titles", h("h1", title), about && h("p.about", about)), h(".actions", actions));

export const card = (title, controls, ...content) =>
  h("section.card", (title || controls) && h("header", h("h2", title), h(".actions", controls)), content);

export const stat = (label, value, unit, note) =>
  h(".stat", h("dt", label), h("dd", h("b", value), unit && h("span", unit)), h("dd.note", note));

export const facts = (pairs) =>
  h(
    "dl.facts",
    pairs.filter((pair) => pair?.[1]).map(([name, value]) => h("div", h("dt", name), h("dd", value))),
  );

export const empty = (title, ...advice) => h(".empty", h("h3", title), h("p", advice));
export const loading = () =>
  h(".loading", { role: "status", "aria-label": "Loading" }, h("i"), h("i"), h("i"));
export const callout = (kind, title, ...content) => h(`.callout.${kind}`, title && h("h2", title), content);

export function problem(error) {
  const titles = { forbidden: "This is private", not_found: "Not found" };
  return empty(titles[error.code] ?? "This could not be loaded", prose(capital(error.message)));
}

/** What `draw` makes of a live source's data, or else its loading or its error. */
export const shown = ({ data, error }, draw) =>
  data !== undefined ? draw(data) : error ? problem(error) : loading();

/** A bar that is filled to `part`, from 0 to 1. */
export const meter = (part, colour, ...marks) =>
  h(
    "span.meter",
    h("i", { style: { width: `${100 * Math.min(part || 0, 1)}%`, "--colour": colour } }),
    marks,
  );

/**
 * Each column is [title, cell of a row, classes]. "number" aligns it right, and "wide" hides it on a phone.
 * A column that is false is left out.
 */
export function table(columns, rows, propsOf = () => ({})) {
  const used = columns.filter(Boolean);
  const head = used.map(([title, , kind]) => h("th", { class: kind, scope: "col" }, title));
  const line = (row) =>
    h(
      "tr",
      propsOf(row),
      used.map(([, cell, kind]) => h("td", { class: kind }, cell(row))),
    );
  return h(".scroller", h("table", h("thead", h("tr", head)), h("tbody", rows.map(line))));
}

/** Links that set one parameter of the address. `choices` maps values to labels. */
export const segments = (label, name, choices, chosen, also = {}) =>
  h(
    "nav.segments",
    { "aria-label": label },
    Object.entries(choices).map(([value, text]) =>
      h("a", { href: here({ [name]: value, ...also }), "aria-current": value === chosen && "true" }, text),
    ),
  );

export const choice = (label, name, choices, chosen, also = {}) =>
  h(
    "select",
    {
      "aria-label": label,
      value: String(chosen ?? ""),
      onchange: (e) => go(here({ [name]: e.target.value, ...also })),
    },
    choices.map(([value, text]) => h("option", { value: String(value) }, text)),
  );

let typing;

export const search = (label, text, also = {}) =>
  h("input", {
    type: "search",
    placeholder: label,
    "aria-label": label,
    maxlength: 200,
    after: (input) => input !== document.activeElement && !typing && (input.value = text ?? ""),
    oninput: ({ target }) => {
      clearTimeout(typing);
      typing = setTimeout(() => {
        typing = null;
        if (target.isConnected) go(here({ q: target.value, ...also }), { replace: true });
      }, 200);
    },
  });

export const pager = (text, ...links) =>
  h(
    "footer.pager",
    h("span", text),
    links.map((link) => link && h("a.button", { href: link[1] }, link[0])),
  );
