// How far a job's tasks have come.

import { h } from "../lib/dom.js";
import { number, sum } from "../lib/format.js";

const ORDER = ["succeeded", "failed", "cancelled", "running", "queued"];

export const taskCount = (counts) => sum(Object.values(counts));

export const describeCounts = (counts) =>
  ORDER.filter((name) => counts[name])
    .map((name) => `${number(counts[name])} ${name}`)
    .join(", ");

export const progress = (counts) =>
  h(
    "span.progress",
    { title: describeCounts(counts) },
    h(
      "span.pieces",
      ORDER.map((name) => counts[name] > 0 && h(`i.${name}`, { style: { "flex-grow": counts[name] } })),
    ),
    `${number(counts.succeeded)} / ${number(taskCount(counts))}`,
  );
