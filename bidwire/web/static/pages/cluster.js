// The cluster: its totals, and a map of who holds each node and GPU.

import { colourOf } from "../lib/colours.js";
import { h, once } from "../lib/dom.js";
import { jobName, milli, number, percent, plural, sum } from "../lib/format.js";
import { live, SHARED } from "../lib/live.js";
import { here, jobUrl } from "../lib/router.js";
import {
  callout,
  card,
  empty,
  heading,
  nodeLink,
  pager,
  prose,
  search,
  shown,
  stat,
} from "../parts/basics.js";
import { legend } from "../parts/chart.js";
import { denseMap, held, nodeCard } from "../parts/node_map.js";
import { overTime } from "./cluster/over_time.js";

const CARDS = 48;
const NAMED_OWNERS = 8;
const NAMED_IDLE = 5;
const byName = new Intl.Collator("en", { numeric: true }).compare;

export function clusterPage({ query }) {
  const map = live("/cluster", SHARED);
  return [
    heading("Cluster", map.data && totalsOf(map.data).about),
    shown(map, (cluster) => [
      stats(cluster),
      idleGpus(cluster),
      nodeMap(cluster, query),
      overTime(totalsOf(cluster), query),
    ]),
  ];
}

const totalsOf = once(({ nodes: all, jobs }) => {
  const nodes = all.filter((node) => node.state !== "lost");
  const gpus = nodes.flatMap((node) => node.gpus);
  const measured = gpus.filter((gpu) => gpu.used_percent != null);
  const out = Object.entries(Object.groupBy(all, (node) => node.state)).filter(
    ([state]) => state !== "ready",
  );
  const used = nodes.filter((node) => node.used);
  const owners = Object.entries(Object.groupBy(jobs, (job) => job.owner)).sort(
    (a, b) => b[1].length - a[1].length,
  );
  return {
    about: [plural(all.length, "node"), ...out.map(([state, its]) => `${number(its.length)} ${state}`)].join(
      " · ",
    ),
    gpus: gpus.length,
    heldGpu: sum(gpus, (gpu) => held(gpu.holdings)),
    usedGpu: measured.length ? sum(measured, (gpu) => gpu.used_percent * 10) : null,
    stranded: sum(nodes, (node) => node.stranded_gpu_milli),
    freeGpu: sum(nodes, (node) => node.free.gpu_milli),
    cpu: sum(nodes, (node) => node.total.cpu_milli),
    heldCpu: sum(nodes, (node) => held(node.holdings)),
    usedCpu: used.length ? sum(used, (node) => node.used.cpu_milli) : null,
    running: sum(nodes, (node) => node.running),
    idle: nodes.flatMap((node) => node.gpus.flatMap((gpu, at) => (gpu.idle ? [{ node, gpu, at }] : []))),
    owners: owners
      .slice(0, NAMED_OWNERS)
      .map(([name]) => name)
      .sort(),
  };
});

function stats(cluster) {
  const all = totalsOf(cluster);
  const note = (part, used) => `${percent(part || 0)} held${used === null ? "" : ` · ${milli(used)} in use`}`;
  return h(
    "dl.stats",
    all.gpus > 0 && [
      stat(
        "GPUs held",
        milli(all.heldGpu),
        `of ${number(all.gpus)}`,
        note(all.heldGpu / all.gpus / 1000, all.usedGpu),
      ),
      stat(
        "GPUs stranded",
        milli(all.stranded),
        `of ${milli(all.freeGpu)} free`,
        "in gaps too small for recent tasks",
      ),
    ],
    stat("CPUs held", milli(all.heldCpu), `of ${milli(all.cpu)}`, note(all.heldCpu / all.cpu, all.usedCpu)),
    stat(
      "Tasks running",
      number(all.running),
      "",
      h("a", { href: "/jobs?state=running" }, `in ${plural(cluster.jobs.length, "job")}`),
    ),
    stat(
      "Tasks waiting",
      number(cluster.queued_tasks),
      "",
      h("a", { href: "/jobs?state=queued" }, `in ${plural(cluster.queued_jobs, "job")}`),
    ),
  );
}

function idleGpus(cluster) {
  const { idle } = totalsOf(cluster);
  const holder = (job) => [" ", h("a", { href: jobUrl(job.id) }, h("bdi", jobName(job))), ` (${job.owner})`];
  const line = ({ node, gpu, at }) =>
    h(
      "p",
      nodeLink(node.name),
      `, GPU ${at}:`,
      gpu.holdings.map((each) => holder(cluster.jobs[each.job])),
    );
  return (
    idle.length > 0 &&
    callout("warn", `${plural(idle.length, "GPU")} held and idle`, idle.slice(0, NAMED_IDLE).map(line))
  );
}

let filtered = {};

function matching({ nodes, jobs }, text) {
  if (filtered.nodes !== nodes || filtered.text !== text) {
    const words = text.toLowerCase().split(/\s+/).filter(Boolean);
    const about = (node) =>
      [node.name, node.pool, node.state, ...node.gpus.map((gpu) => gpu.model)]
        .concat(node.holdings.flatMap(({ job }) => [jobs[job].owner, jobs[job].name]))
        .join(" ")
        .toLowerCase();
    const found = words.length
      ? nodes.filter((node) => words.every((word) => about(node).includes(word)))
      : nodes;
    filtered = {
      nodes,
      text,
      found: found.toSorted((a, b) => !a.gpus.length - !b.gpus.length || byName(a.name, b.name)),
    };
  }
  return filtered.found;
}

function nodeMap(cluster, query) {
  if (!cluster.nodes.length) {
    return card(
      "Nodes",
      "",
      empty(
        "No node has joined",
        prose("Run `bidwire invite node NAME` here, and the command that it prints on the new machine."),
      ),
    );
  }
  const nodes = matching(cluster, query.q ?? "");
  const first = Math.min(Math.max(parseInt(query.from) || 0, 0), Math.max(nodes.length - 1, 0));
  const last = Math.min(first + CARDS, nodes.length);
  const { owners, gpus, usedCpu } = totalsOf(cluster);
  const key = [
    ...owners.map((name) => ({ name, colour: colourOf(name) })),
    ...(gpus
      ? [{ name: "stranded", colour: nodes.length > CARDS ? "var(--stranded)" : "var(--hatching)" }]
      : []),
    { name: "free", colour: "var(--track)" },
    ...(usedCpu === null ? [] : [{ name: "in use", colour: "var(--underline)" }]),
  ];
  return card(
    "Nodes",
    [legend(key), search("Node, model, owner or job", query.q, { from: null })],
    nodes.length > CARDS && denseMap(nodes, cluster.jobs),
    nodes.length
      ? h(
          ".nodes",
          nodes.slice(first, last).map((node) => nodeCard(node, cluster.jobs)),
        )
      : empty("No node matches", h("a", { href: here({ q: null }) }, "Show all nodes")),
    nodes.length > CARDS &&
      pager(
        `${number(first + 1)}–${number(last)} of ${number(nodes.length)}`,
        first > 0 && ["Previous", here({ from: Math.max(first - CARDS, 0) })],
        last < nodes.length && ["Next", here({ from: last })],
      ),
  );
}
