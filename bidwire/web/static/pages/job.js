// One job: its state and why, its actions, and a tab for each side of it.

import { url } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { between, capital, jobName, moment, plural } from "../lib/format.js";
import { isLarge, live } from "../lib/live.js";
import { jobUrl } from "../lib/router.js";
import { callout, card, empty, heading, owner, prose, shown, state, when } from "../parts/basics.js";
import { taskCount } from "../parts/progress.js";
import { actions } from "./job/actions.js";
import { chartsTab } from "./job/charts.js";
import { filesTab } from "./job/files.js";
import { logsTab } from "./job/logs.js";
import { overviewTab } from "./job/overview.js";

const TABS = {
  "": ["Overview", overviewTab],
  logs: ["Logs", logsTab],
  charts: ["Charts", chartsTab],
  files: ["Files", filesTab],
};
const NAMED_REASONS = 12;

export function jobPage({ session, query, path: [name, tab = ""] }) {
  const index = Math.max(parseInt(query.task) || 0, 0);
  const status = live(url(`/jobs/${encodeURIComponent(name)}`, { tasks: index || null, limit: 1 }), {
    series: `job ${name}`,
  });
  return [
    h("nav.crumbs", h("a", { href: "/jobs" }, "Jobs")),
    shown(status, (job) => {
      const about = [
        state(job.state),
        owner(job.owner),
        h("span", "submitted ", when(job.submitted_at)),
        job.ended_at && h("span", `took ${between(job.submitted_at, job.ended_at)}`),
        h("code", job.id),
        job.shared && h("span.tag", "shared"),
      ];
      const links = Object.entries(TABS).map(([key, [title]]) =>
        h(
          "a",
          { href: jobUrl(job.id, key, { task: query.task }), "aria-current": key === tab && "page" },
          title,
        ),
      );
      const draw = TABS[tab]?.[1] ?? (() => empty("A job has no such page", "Choose one above."));
      return [
        heading(h("bdi", jobName(job)), about, actions(job, session)),
        job.readable ? reason(job) : isPrivate(job),
        job.notification?.state === "failed" &&
          callout("warn", "Its webhook was not told", h("p", prose(capital(job.notification.error ?? "")))),
        job.advice?.length > 0 &&
          callout(
            "info",
            "Next time",
            job.advice.map((text) => h("p", prose(capital(text)))),
          ),
        h(
          "nav.tabs",
          { "aria-label": "Sides of the job" },
          links,
          h("a", { href: url("/auctions", { job: job.id }) }, "Auctions"),
        ),
        h(
          ".stack",
          { key: tab },
          job.readable || !tab
            ? draw({ job, task: job.tasks[0], query })
            : card("", "", empty("This is private", "Only its owner and admins see this part of a job.")),
        ),
      ];
    }),
  ];
}

const isPrivate = (job) =>
  callout(
    "info",
    "",
    h(
      "p",
      prose(
        `This job is ${job.owner}'s. Its command, logs and files show once they run \`bidwire share ${job.id}\`.`,
      ),
    ),
  );

function reason(job) {
  if (!job.reason || job.reason === "cancelled") return "";
  const text = h("p.reason", prose(capital(job.reason)));
  if (job.state === "failed")
    return callout(
      "bad",
      "Why it failed",
      text,
      h(
        "p",
        h(
          "a",
          { href: jobUrl(job.id, "logs", { task: job.reason.match(/; task (\d+):/)?.[1] }) },
          "Read its output",
        ),
      ),
    );
  if (!job.counts.queued) return callout("info", "", text);
  const title =
    job.counts.queued < taskCount(job.counts)
      ? `Why ${plural(job.counts.queued, "task")} must wait`
      : "Why it waits";
  // This ranks every node, so in a large cluster it is asked for once.
  const why = live(`/jobs/${job.id}/why`, { every: !isLarge && 5000 }).data;
  const group = ({ count, reason, examples }) =>
    h(
      "li",
      h("b", plural(count, "node")),
      h("span", prose(reason)),
      h("bdi.faint", examples.slice(0, 3).join(", "), count > 3 && ", …"),
    );
  return callout(
    "warn",
    title,
    text,
    why?.starts_by &&
      h("p", `It should start by ${moment(why.starts_by)}, going by running tasks' timeouts.`),
    why?.groups.length > 0 &&
      !job.spec.cron &&
      h(
        "details",
        h("summary", "Node by node"),
        h("ul.causes", why.groups.slice(0, NAMED_REASONS).map(group)),
      ),
  );
}
