// Keeps the data that is on the page fresh. What a drawing no longer asks for is forgotten.

import { get } from "./api.js";
import { redraw } from "./dom.js";

const LEAST_MS = 1500;
const MOST_MS = 60_000;
// From so many nodes and jobs on, an answer can be dear to the requester.
const LARGE = 2000;

/** The options for an answer that the requester makes once for all who ask. */
export const SHARED = { pace: 20 };

const sources = new Map();
export let isLarge = false;

export function noteSize({ nodes, jobs }) {
  isLarge = nodes + jobs > LARGE;
}

/**
 * {data, error} of a path, for now. Options:
 *   every: the least milliseconds between two loads, or false to load once
 *   pace: in a large cluster, wait so many times as long as the last load took
 *   series: a name. Until this path has loaded, show what the last one of that name had
 *   load: in place of a GET, a function that gets the data so far
 */
export function live(path, options = {}) {
  let source = sources.get(path);
  if (!source) {
    const earlier =
      options.series && [...sources.values()].find((each) => each.options.series === options.series);
    sources.set(path, (source = { path, options, data: earlier?.data, dueAt: 0 }));
    load(source);
  }
  source.options = options;
  source.isShown = true;
  return source;
}

async function load(source) {
  const began = performance.now();
  source.isLoading = true;
  source.isStale = false;
  try {
    source.data = await (source.options.load?.(source.data) ?? get(source.path));
    source.error = null;
  } catch (error) {
    source.error = error;
    if (!error.passes) source.data = undefined;
  }
  const now = performance.now();
  source.isLoading = false;
  source.loadedAt = now;
  source.tookMs = now - began;
  redraw();
}

function isDue({ options: { every = LEAST_MS, pace = 200 }, error, loadedAt, tookMs, isStale }) {
  const age = performance.now() - loadedAt;
  if (isStale || error?.passes) return isStale || age >= LEAST_MS;
  return every !== false && age >= Math.max(every, isLarge ? Math.min(pace * tookMs, MOST_MS) : 0);
}

function loadWhatIsDue() {
  if (document.hidden) return;
  for (const source of sources.values()) if (!source.isLoading && isDue(source)) load(source);
}

/** After a change, or an outage. */
export function refresh() {
  for (const source of sources.values()) source.isStale = true;
  loadWhatIsDue();
}

export function forgetUnshown() {
  for (const [path, source] of sources) {
    if (!source.isShown) sources.delete(path);
    source.isShown = false;
  }
}

setInterval(loadWhatIsDue, 100);
