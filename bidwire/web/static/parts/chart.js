// A chart of lines or stacked areas. It stretches with its box, and reads out the values under the pointer.

import { h, redraw } from "../lib/dom.js";
import { swatch } from "./basics.js";

const SIDE = 1000;
const X_TICKS = [0, 0.25, 0.5, 0.75, 1];
let pointer = null;

/**
 * Each of `series` is {name, colour, points: [[x, y]]}, and stacked ones have the same x values.
 * `limit` is {name, value}, drawn as a dashed line. `x` and `y` format a value. `y` steps in `unit`s.
 */
export function chart({ title, series, x, y, stacked = false, limit, fromZero = true, unit = 1, least = 0 }) {
  const drawn = series.filter((each) => each.points.length);
  const layers = stacked ? stack(drawn) : drawn.map((each) => each.points);
  const xs = layers.flat().map((point) => point[0]);
  const ys = [
    ...layers.flat().map((point) => point[1]),
    ...(limit ? [limit.value] : []),
    ...(fromZero ? [0, least] : []),
  ];
  const [left, right] = xs.length ? [Math.min(...xs), Math.max(...xs)] : [0, 1];
  const ticks = niceTicks(Math.min(...ys) / unit, Math.max(...ys) / unit).map((tick) => tick * unit);
  const across = (value) => (right > left ? (value - left) / (right - left) : 0.5);
  const down = (value) => 1 - (value - ticks[0]) / (ticks.at(-1) - ticks[0]);
  const line = (points) =>
    points.map(([a, b]) => `${(SIDE * across(a)).toFixed(1)},${(SIDE * down(b)).toFixed(1)}`).join("L");

  const paths = layers.map((points, at) => {
    const style = { "--colour": drawn[at].colour };
    const floor =
      stacked && at
        ? layers[at - 1].toReversed()
        : [
            [points.at(-1)[0], ticks[0]],
            [points[0][0], ticks[0]],
          ];
    return [
      (stacked || (drawn.length === 1 && fromZero)) &&
        h("path.area", { style, d: `M${line([...points, ...floor])}Z` }),
      h("path.line", { style, class: points.length === 1 && "dot", d: `M${line(points)}h0` }),
    ];
  });
  const point = (part) => {
    pointer = part === null ? null : { title, part: Math.min(Math.max(part, 0), 1) };
    redraw();
  };
  const plot = h(
    ".plot",
    {
      tabindex: 0,
      role: "img",
      "aria-label": `${title}. ${drawn.map((each) => `${each.name}: last ${y(each.points.at(-1)[1])}`).join(", ")}`,
      onpointermove: (event) => {
        const box = event.currentTarget.getBoundingClientRect();
        point((event.clientX - box.left) / box.width);
      },
      onpointerleave: () => point(null),
      onblur: () => point(null),
      onkeydown: ({ key }) =>
        /^Arrow[LR]/.test(key) && point((pointer?.part ?? 1) + (key === "ArrowLeft" ? -0.02 : 0.02)),
    },
    ticks.map((tick) => h(".rule", { style: { top: `${100 * down(tick)}%` } }, h("span", y(tick)))),
    h("svg", { viewBox: `0 0 ${SIDE} ${SIDE}`, preserveAspectRatio: "none" }, paths.toReversed()),
    limit && h(".limit", { style: { top: `${100 * down(limit.value)}%` } }, h("span", limit.name)),
    pointer?.title === title &&
      xs.length > 0 &&
      readout(drawn, left + pointer.part * (right - left), across, x, y),
  );
  const labels =
    right > left ? X_TICKS.map((part) => x(left + part * (right - left))) : xs.slice(0, 1).map(x);
  return h(
    "figure.chart",
    h("figcaption", h("h3", title), series.length > 1 && legend(drawn)),
    plot,
    h(
      ".axis",
      labels.map((label, at) => h("span", label === labels[at - 1] ? "" : label)),
    ),
  );
}

export const legend = (items) =>
  h(
    ".legend",
    items.map((each) => h("span", swatch(each.colour), h("bdi", each.name))),
  );

function stack(series) {
  const layers = [];
  for (const { points } of series)
    layers.push(points.map(([x, y], at) => [x, y + (layers.at(-1)?.[at][1] ?? 0)]));
  return layers;
}

function niceTicks(low, high) {
  const span = high - low || Math.abs(high) || 1;
  const power = 10 ** Math.floor(Math.log10(span / 4));
  const step = power * [1, 2, 5, 10].find((factor) => span / (factor * power) <= 4.001);
  const first = Math.floor(low / step);
  const count = Math.max(Math.ceil(high / step - 1e-9) - first, 1);
  // Values near the ends of what a float holds have no such steps.
  return count < 10 ? Array.from({ length: count + 1 }, (_, at) => (first + at) * step) : [0, 1];
}

function readout(series, wanted, across, x, y) {
  const nearest = (points) =>
    points.reduce((a, b) => (Math.abs(b[0] - wanted) < Math.abs(a[0] - wanted) ? b : a));
  const found = series.map((each) => nearest(each.points));
  const at = nearest(found)[0];
  return h(
    ".cursor",
    { class: across(at) > 0.5 && "flipped", style: { left: `${100 * across(at)}%` } },
    h(
      ".readout",
      h("strong", x(at)),
      series.map((each, n) => h("div", swatch(each.colour), h("bdi", each.name), h("b", y(found[n][1])))),
    ),
  );
}
