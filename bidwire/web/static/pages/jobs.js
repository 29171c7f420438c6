// Every job that the cluster keeps, with a search and filters.

import { url } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { between, jobName, number, plural, shortId, since } from "../lib/format.js";
import { live } from "../lib/live.js";
import { here, jobUrl } from "../lib/router.js";
import {
  card,
  choice,
  empty,
  heading,
  none,
  owner,
  pager,
  prose,
  search,
  segments,
  shown,
  state,
  table,
  when,
} from "../parts/basics.js";
import { progress } from "../parts/progress.js";

const STATES = {
  "": "All",
  running: "Running",
  queued: "Waiting",
  failed: "Failed",
  succeeded: "Succeeded",
  cancelled: "Cancelled",
};
const PERIODS = [
  ["", "Any time"],
  ["1h", "Last hour"],
  ["24h", "Last day"],
  ["7d", "Last week"],
  ["30d", "Last 30 days"],
];
const FIRST_PAGE = { before: null };

export function jobsPage({ session, query }) {
  const { q, before } = query;
  const asked = url("/jobs", {
    q,
    state: query.state,
    owner: query.owner,
    since: since(query.since),
    before,
  });
  const found = live(asked, { series: "jobs" });
  const others = new Set([query.owner, ...(found.data?.jobs ?? []).map((job) => job.owner)]);
  const owners = [...others].filter((name) => name && name !== session.identity).sort();
  const { jobs, unfinished_jobs } = session.census;
  return [
    heading("Jobs", `${number(unfinished_jobs)} unfinished · ${number(jobs - unfinished_jobs)} ended`),
    h(
      ".toolbar",
      search("Search names, commands, owners and ids", q, FIRST_PAGE),
      segments("State", "state", STATES, query.state ?? "", FIRST_PAGE),
      choice(
        "Owner",
        "owner",
        [["", "Everyone"], [session.identity, "Mine"], ...owners.map((name) => [name, name])],
        query.owner,
        FIRST_PAGE,
      ),
      choice("Submitted", "since", PERIODS, query.since, FIRST_PAGE),
    ),
    card(
      "",
      "",
      shown(found, (page) => (page.jobs.length ? list(page, before) : nothing(jobs))),
    ),
  ];
}

const nothing = (jobs) =>
  jobs
    ? empty("No job matches", h("a", { href: "/jobs" }, "Clear the search and the filters"))
    : empty(
        "No jobs yet",
        h("a", { href: "/submit" }, "Submit one here"),
        prose(", or run `bidwire run -- echo hello`."),
      );

function list({ jobs, next }, before) {
  const title = (job) =>
    h(
      "a.job-title",
      { href: jobUrl(job.id) },
      h("bdi", jobName(job)),
      h("small", job.command === null ? "private" : h("code", job.command)),
    );
  return [
    table(
      [
        ["Job", title, "fills"],
        ["State", (job) => state(job.state)],
        ["Tasks done", (job) => progress(job.counts), "wide"],
        ["Owner", (job) => owner(job.owner), "wide"],
        ["Each task needs", (job) => h("span.soft", job.needs), "wider"],
        ["Submitted", (job) => when(job.submitted_at), "number"],
        ["Took", (job) => (job.ended_at ? between(job.submitted_at, job.ended_at) : none()), "number wide"],
        ["Id", (job) => h("code.faint", shortId(job.id)), "wider"],
      ],
      jobs,
      (job) => ({ key: job.id }),
    ),
    (before || next !== null) &&
      pager(
        plural(jobs.length, "job"),
        before && ["Newest", here(FIRST_PAGE)],
        next !== null && ["Older", here({ before: next })],
      ),
  ];
}
