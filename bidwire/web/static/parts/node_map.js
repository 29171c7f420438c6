// Nodes as cards with a cell for each GPU, or, where there are many, as one dense picture.

import { colourOf } from "../lib/colours.js";
import { h, redraw } from "../lib/dom.js";
import { jobName, milli, number, percent, plural, size, sum } from "../lib/format.js";
import { go, jobUrl, nodeUrl } from "../lib/router.js";
import { state } from "./basics.js";

const WHOLE = 1000;
const STRANDED = "var(--stranded)";
const FREE = "var(--track)";
const MAX_SHOWN_HOLDERS = 24;

export const held = (holdings) => sum(holdings, (each) => each.amount);

/** Stranding is known for a node as a whole. It is drawn on the GPUs that have least free. */
function strandedByGpu(node) {
  const free = node.gpus.map((gpu) => (gpu.withheld ? 0 : Math.max(WHOLE - held(gpu.holdings), 0)));
  const stranded = free.map(() => 0);
  let left = node.stranded_gpu_milli;
  for (const at of [...free.keys()].sort((a, b) => free[a] - free[b]))
    left -= stranded[at] = Math.min(free[at], left);
  return stranded;
}

function piece(job, part, what) {
  const style = { "flex-basis": `${100 * part}%`, "--colour": colourOf(job.owner) };
  return h("a", {
    href: jobUrl(job.id),
    style,
    tabindex: -1,
    title: `${jobName(job)} · ${job.owner} · ${what}`,
  });
}

export function gpuCells(node, jobs) {
  const stranded = strandedByGpu(node);
  const cell = (gpu, at) =>
    h(
      ".gpu",
      { title: gpu.withheld ? `Withheld: ${gpu.withheld}` : gpu.model },
      h(
        ".cell",
        { class: gpu.withheld && "withheld" },
        gpu.holdings.map((each) => piece(jobs[each.job], each.amount / WHOLE, `${milli(each.amount)} GPU`)),
        stranded[at] > 0 && h("i.stranded", { style: { "flex-basis": `${stranded[at] / 10}%` } }),
      ),
      gpu.used_percent != null && h("span", { class: gpu.idle && "idle" }, `${number(gpu.used_percent, 0)}%`),
    );
  return h(".gpus", node.gpus.map(cell));
}

function gauge(label, pieces, usedPart, text) {
  const used = usedPart != null && h("b", { style: { width: percent(Math.min(usedPart, 1)) } });
  return h(".gauge", h("span", label), h(".bar", h(".pieces", pieces), used), h("span", text));
}

export function gauges({ total, free, holdings, used }, jobs) {
  const cpus = holdings
    .slice(0, MAX_SHOWN_HOLDERS)
    .map((each) => piece(jobs[each.job], each.amount / total.cpu_milli, `${milli(each.amount)} CPU`));
  const plain = (part) => h("i", { style: { "flex-basis": `${100 * part}%` } });
  const rest = held(holdings.slice(MAX_SHOWN_HOLDERS));
  const memory = total.memory_bytes - free.memory_bytes;
  return [
    gauge(
      "CPU",
      [cpus, rest > 0 && plain(rest / total.cpu_milli)],
      used && used.cpu_milli / total.cpu_milli,
      `${milli(held(holdings))} / ${milli(total.cpu_milli)}`,
    ),
    gauge(
      "RAM",
      memory > 0 && plain(memory / total.memory_bytes),
      used && used.memory_bytes / total.memory_bytes,
      `${number(memory / 2 ** 30, 0)} / ${size(total.memory_bytes)}`,
    ),
  ];
}

export function models(node) {
  const groups = Object.entries(Object.groupBy(node.gpus, (gpu) => gpu.model));
  return (
    groups.map(([model, gpus]) => `${gpus.length} × ${model.replace(/^NVIDIA /, "")}`).join(", ") || "No GPU"
  );
}

export const nodeCard = (node, jobs) =>
  h(
    "article.node",
    { key: node.name, class: node.state !== "ready" && "out" },
    h(
      "header",
      h("a", { href: nodeUrl(node.name) }, h("bdi", node.name)),
      node.state === "ready" ? h("span", models(node)) : state(node.state),
    ),
    node.gpus.length
      ? gpuCells(node, jobs)
      : h("p.no-gpu", node.running ? plural(node.running, "task") : "Idle"),
    gauges(node, jobs),
  );

/** A square for each node, filled from below: its GPUs, or its CPUs if it has none. One path has each colour. */
function squares(nodes, jobs, columns) {
  const paths = new Map();
  nodes.forEach((node, at) => {
    const whole = node.gpus.length * WHOLE || node.total.cpu_milli;
    const parts = new Map();
    for (const { job, amount } of node.gpus.length
      ? node.gpus.flatMap((gpu) => gpu.holdings)
      : node.holdings) {
      const colour = colourOf(jobs[job].owner);
      parts.set(colour, (parts.get(colour) ?? 0) + amount);
    }
    parts.set(STRANDED, node.stranded_gpu_milli).set(node.state === "ready" ? FREE : "var(--faint)", whole);
    let filled = 0;
    for (const [colour, amount] of parts) {
      const height = Math.min((8 * amount) / whole, 8 - filled);
      const top = Math.floor(at / columns) * 10 + 9 - (filled += height);
      if (height > 0)
        paths.set(colour, `${paths.get(colour) ?? ""}M${(at % columns) * 10 + 1} ${top}h8v${height}h-8z`);
    }
  });
  return [...paths].map(([fill, d]) => h("path", { key: fill, style: { fill }, d }));
}

let picture = {};
let pointedAt = null;

export function denseMap(nodes, jobs) {
  const columns = Math.ceil(Math.max(Math.sqrt(nodes.length * (innerWidth > 700 ? 5 : 1)), innerWidth / 28));
  if (picture.nodes !== nodes || picture.columns !== columns)
    picture = { nodes, columns, paths: squares(nodes, jobs, columns) };
  const under = (event) => {
    const box = event.currentTarget.getBoundingClientRect();
    const [x, y] = [event.clientX - box.left, event.clientY - box.top].map((at) =>
      Math.floor((at * columns) / box.width),
    );
    return nodes[y * columns + x];
  };
  const node = nodes.find((each) => each.name === pointedAt);
  return h(
    ".dense",
    h(
      "svg",
      {
        viewBox: `0 0 ${columns * 10} ${Math.ceil(nodes.length / columns) * 10}`,
        role: "img",
        "aria-label": `A map of ${plural(nodes.length, "node")}. The cards below list them.`,
        onclick: (event) => under(event) && go(nodeUrl(under(event).name)),
        onpointermove: (event) => {
          pointedAt = under(event)?.name;
          redraw();
        },
      },
      picture.paths,
    ),
    h(
      "p.faint",
      node
        ? `${node.name} · ${models(node)} · ${plural(node.running, "task")} · ${node.state}`
        : "One square is one node.",
    ),
  );
}
