// An attempt's output. It opens at the end, and follows for as long as the reader stays there.

import { get, url } from "../../lib/api.js";
import { h } from "../../lib/dom.js";
import { capital } from "../../lib/format.js";
import { live } from "../../lib/live.js";
import { LogText } from "../../lib/log_text.js";
import { here } from "../../lib/router.js";
import { card, empty, prose, shown } from "../../parts/basics.js";
import { downloadButton } from "../../parts/overlays.js";
import { notRun, picked, picker } from "./picker.js";

const FIRST_BYTES = 2 ** 16;
const MOST_BYTES = 2 ** 22;
const NEAR_END_PX = 24;

export function logsTab({ job, task, query }) {
  const { attempt, place } = picked(task, query);
  const controls = [
    picker(job, task, query),
    attempt && downloadButton(url(`/jobs/${job.id}/logs/download`, place), "Download"),
  ];
  if (!attempt) return card("Output", controls, notRun(task));
  const last_bytes = Math.min(Math.max(parseInt(query.bytes) || 0, FIRST_BYTES), MOST_BYTES);
  const path = url(`/jobs/${job.id}/logs`, { ...place, last_bytes });
  const source = live(path, {
    every: attempt.ended_at ? 3000 : 700,
    pace: 100,
    load: (log) => read(path, log, last_bytes),
  });
  return card(
    "Output",
    controls,
    shown(source, (log) => output(log, path, attempt, last_bytes)),
  );
}

/** A task that prints faster than this can read is taken up again at its end. */
async function read(path, log, bytes) {
  let page = log && (await get(`${path}&cursor=${log.cursor}`));
  const text = page && !page.more ? log.text : new LogText(8 * bytes);
  if (text !== log?.text) page = await get(path);
  page.chunks.forEach((chunk) => text.add(chunk));
  const blocks = text === log?.text && !page.chunks.length ? log.blocks : text.blocks();
  return { text, blocks, cursor: page.cursor, removed: page.removed };
}

function output({ text, blocks, removed }, key, attempt, bytes) {
  if (!blocks.length) {
    if (removed) return empty("Its output is gone", prose(capital(removed)));
    return empty(
      "No output",
      attempt.ended_at ? "This attempt printed nothing." : "Lines show here as the task prints them.",
    );
  }
  const earlier =
    bytes < MOST_BYTES
      ? h("a", { href: here({ bytes: bytes * 8 }) }, "Show more")
      : "Download has all of it.";
  return h(
    "pre.log",
    {
      key,
      tabindex: 0,
      "aria-label": "Output",
      onscroll: ({ target }) =>
        (target.isHeld = target.scrollHeight - target.scrollTop - target.clientHeight > NEAR_END_PX),
      after: (element) => element.isHeld || (element.scrollTop = element.scrollHeight),
    },
    removed && h("span.gap", `Some output is gone: ${removed}`),
    text.isCut && h("span.gap", "This is the end of a longer output. ", earlier),
    blocks.map((block) => h(`span.${block.stream}`, block.text)),
  );
}
