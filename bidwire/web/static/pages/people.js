// The owners: their shares, what they hold now, their hours and their storage.

import { url } from "../lib/api.js";
import { colourOf } from "../lib/colours.js";
import { h } from "../lib/dom.js";
import { jobName, milli, number, percent, shortId, since, size, sum } from "../lib/format.js";
import { live } from "../lib/live.js";
import { jobUrl } from "../lib/router.js";
import { card, empty, heading, meter, none, owner, segments, shown, table } from "../parts/basics.js";

const PERIODS = { "24h": "Day", "7d": "Week", "30d": "30 days", all: "All" };
const LARGEST_JOBS = 5;

export function peoplePage({ session, query }) {
  const period = PERIODS[query.period] ? query.period : "7d";
  const usage = live(url("/usage", { since: since(period) }), { every: 5000, series: "usage" });
  const storage = live("/storage", { every: 30_000, pace: 400 });
  const person = (name) =>
    h(
      "a.quiet",
      { href: url("/jobs", { owner: name }) },
      owner(name),
      name === session.identity && h("span.tag", "you"),
    );
  return [
    heading("People", "The next task goes to whoever holds least of their share."),
    card(
      "Shares and holdings",
      "",
      shown(live("/users"), (users) => shares(users, person)),
    ),
    h(
      ".halves",
      card(
        "Hours held",
        segments("Period", "period", PERIODS, period),
        shown(usage, (rows) => hours(rows, person)),
      ),
      card(
        "Storage",
        storage.data &&
          h(
            "span.soft",
            `${size(storage.data.used_bytes)} used · ${size(Math.max(storage.data.free_bytes, 0))} free`,
          ),
        shown(storage, (data) => stored(data, person)),
      ),
    ),
  ];
}

function shares(users, person) {
  const pools = live("/pools", { every: 10_000 }).data ?? [];
  const capacity = (key) => sum(pools, (pool) => pool.total[key]);
  const resource = capacity("gpu_milli") ? "gpu_milli" : "cpu_milli";
  // A share is a part of the whole cluster, so the bar that it marks must be too.
  const all = capacity(resource) || Infinity;
  const share = ({ share, running, queued }) =>
    running + queued ? percent(share) : h("span.faint", `${percent(share)} if active`);
  const against = (user) =>
    h(
      "span.measured",
      meter(
        user.held[resource] / all,
        colourOf(user.owner),
        h("b", { style: { left: percent(user.share) }, title: "Their share" }),
      ),
      percent(user.held[resource] / all),
    );
  const count = (user, state, tasks) =>
    tasks ? h("a", { href: url("/jobs", { owner: user.owner, state }) }, number(tasks)) : none();
  return table(
    [
      ["Owner", (user) => person(user.owner)],
      ["Share", share, "number"],
      [`Part of all ${resource === "gpu_milli" ? "GPUs" : "CPUs"}`, against, "fills wide"],
      [
        "GPUs",
        (user) => [
          milli(user.held.gpu_milli),
          user.gpu_limit_milli !== null && h("span.faint", ` limit ${milli(user.gpu_limit_milli)}`),
        ],
        "number",
      ],
      [
        "Preemptible",
        (user) => (user.preemptible_gpu_milli ? milli(user.preemptible_gpu_milli) : none()),
        "number wider",
      ],
      ["CPUs", (user) => milli(user.held.cpu_milli), "number"],
      ["Memory", (user) => (user.held.memory_bytes ? size(user.held.memory_bytes) : none()), "number wide"],
      ["Running", (user) => count(user, "running", user.running), "number wide"],
      ["Waiting", (user) => count(user, "queued", user.queued), "number"],
      ["Recent use", (user) => percent(user.recent_use), "number wider"],
      ["Weight", (user) => number(user.weight), "number wider"],
    ],
    users.toSorted((a, b) => b.held[resource] - a.held[resource]),
    (user) => ({ key: user.owner }),
  );
}

function hours(rows, person) {
  if (!rows.length) return empty("Nothing ran in this period", "Choose a longer one.");
  const key = rows.some((row) => row.gpu_hours) ? "gpu_hours" : "cpu_hours";
  const most = Math.max(...rows.map((row) => row[key]));
  return table(
    [
      ["Owner", (row) => person(row.owner)],
      ["", (row) => meter(row[key] / most, colourOf(row.owner)), "fills"],
      ["GPU hours", (row) => number(row.gpu_hours, most < 1 ? 3 : 1), "number"],
      ["CPU hours", (row) => number(row.cpu_hours, most < 1 ? 3 : 1), "number"],
    ],
    rows.toSorted((a, b) => b[key] - a[key]),
  );
}

function stored({ owners, jobs }, person) {
  if (!owners.length) return empty("The store is empty", "Jobs' logs, uploads and results are counted here.");
  const columns = (first) => [
    first,
    ...Object.entries({
      "Not fetched": "unfetched_bytes",
      Fetched: "fetched_bytes",
      Uploads: "upload_bytes",
      Logs: "log_bytes",
    }).map(([title, key]) => [
      title,
      (row) => (row[key] ? size(row[key]) : none()),
      key === "fetched_bytes" ? "number wide" : "number",
    ]),
  ];
  return [
    table(columns(["Owner", (row) => person(row.owner), "fills"]), owners),
    table(
      columns([
        "Largest jobs",
        (job) =>
          h(
            "a",
            { href: jobUrl(job.id) },
            h("bdi", jobName(job)),
            job.name && h("code.faint", ` ${shortId(job.id)}`),
          ),
        "fills",
      ]),
      jobs.slice(0, LARGEST_JOBS),
    ),
  ];
}
