// One node: what it has, who holds it, and draining.

import { post } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { jobName, milli, number, plural, size } from "../lib/format.js";
import { live } from "../lib/live.js";
import { jobUrl, nodeUrl } from "../lib/router.js";
import {
  callout,
  card,
  empty,
  facts,
  heading,
  none,
  owner,
  prose,
  shown,
  state,
  table,
} from "../parts/basics.js";
import { gauges, gpuCells, held, models } from "../parts/node_map.js";
import { act, ask, tell, tick } from "../parts/overlays.js";

const NOT_READY = {
  draining: "It gets no new tasks until an admin resumes it.",
  silent: "Its agent does not answer, so it is not asked to bid. Its tasks stay there unless it is lost.",
  lost: "Its agent has been away for too long. Start it again, or remove the node with `bidwire forget`.",
};

export function nodePage({ session, path: [name] }) {
  return shown(live(nodeUrl(name)), ({ node, map, jobs }) => {
    const trouble = NOT_READY[map.state] ?? (node.suspended && `It is suspended ${node.suspended}`);
    return [
      h("nav.crumbs", h("a", { href: "/" }, "Cluster")),
      heading(
        h("bdi", node.name),
        [state(map.state), h("span", models(map)), h("span", `pool ${node.pool}`)],
        session.admin && action(node),
      ),
      trouble && callout("warn", "", h("p", prose(trouble))),
      h(
        ".split",
        h(
          ".stack",
          card("Jobs", "", holders(map, jobs)),
          node.gpus.length > 0 && card("GPUs", "", gpuTable(node, map, jobs)),
          node.volumes.length > 0 && card("Volumes", "", volumeTable(node)),
        ),
        h(
          ".stack",
          card(
            "Allocation",
            "",
            h(".node.bare", map.gpus.length > 0 && gpuCells(map, jobs), gauges(map, jobs)),
          ),
          card(
            "About",
            "",
            facts([
              ["Version", node.version],
              [
                "Disk",
                `${size(node.total.disk_bytes - node.free.disk_bytes)} held of ${size(node.total.disk_bytes)}`,
              ],
              ["Stranded", map.gpus.length > 0 && `${milli(map.stranded_gpu_milli)} GPU`],
              ["Trusts", node.trusts.includes("*") ? "every client" : node.trusts.join(", ")],
              [
                "Cannot confine",
                !node.trusts.includes("*") && node.cannot_confine && prose(node.cannot_confine),
              ],
              [
                "Labels",
                h(
                  ".tags",
                  Object.entries(node.labels).map(([key, value]) => h("span.tag", `${key}=${value}`)),
                ),
              ],
            ]),
          ),
        ),
      ),
    ];
  });
}

function action({ name, state, running }) {
  if (state === "draining") {
    const resume = async () => tell(`${(await post(`${nodeUrl(name)}/resume`)).name} takes tasks again`);
    return h("button.primary", { onclick: () => act(resume) }, "Resume");
  }
  const drain = () =>
    ask({
      title: `Drain ${name}?`,
      body: () => [
        h("p", "It gets no new tasks until it is resumed."),
        running > 0 &&
          tick("evict", `Also stop its ${plural(running, "running task")}, and queue them again`),
      ],
      verb: "Drain",
      action: async ({ evict }) => {
        await post(`${nodeUrl(name)}/drain`, { evict: evict?.checked ?? false });
        tell(`${name} is draining`);
      },
    });
  return state === "ready" && h("button", { onclick: drain }, "Drain");
}

const jobLink = (job) => h("a", { href: jobUrl(job.id) }, h("bdi", jobName(job)));

function holders(map, jobs) {
  if (!map.holdings.length)
    return empty("Nothing runs here", "A job that this node wins shows up in this list.");
  const gpu = (job) => held(map.gpus.flatMap((each) => each.holdings).filter((each) => each.job === job));
  return table(
    [
      ["Job", ({ job }) => jobLink(jobs[job])],
      ["Owner", ({ job }) => owner(jobs[job].owner)],
      map.gpus.length > 0 && ["GPUs", ({ job }) => milli(gpu(job)), "number"],
      ["CPUs", ({ amount }) => milli(amount), "number"],
    ],
    map.holdings,
  );
}

function volumeTable({ volumes }) {
  return table(
    [
      ["Folder", ({ folder }) => h("bdi", folder), "wraps"],
      ["Kind", ({ kind }) => kind],
      ["Size", ({ size_bytes }) => size(size_bytes), "number"],
      ["Free", ({ withheld, free_bytes }) => (withheld ? `Withheld: ${withheld}` : size(free_bytes)), "wraps"],
    ],
    volumes,
  );
}

function gpuTable(node, map, jobs) {
  const heldBy = (at) => map.gpus[at].holdings.map((each, n) => [n > 0 && ", ", jobLink(jobs[each.job])]);
  const isMeasured = node.gpus.some((gpu) => gpu.used_percent != null);
  return table(
    [
      ["#", ([at]) => at],
      ["Model", ([, gpu]) => h("span", { title: gpu.id }, gpu.model)],
      [
        "Memory",
        ([, gpu]) => [
          gpu.used_memory_bytes != null && `${size(gpu.used_memory_bytes)} of `,
          size(gpu.memory_bytes),
        ],
        "number wide",
      ],
      isMeasured && [
        "In use",
        ([, gpu]) => (gpu.used_percent == null ? none() : `${number(gpu.used_percent, 0)}%`),
        "number",
      ],
      ["Free", ([, gpu]) => milli(gpu.free_milli), "number"],
      [
        "Held by",
        ([at, gpu]) => (gpu.withheld ? `Withheld: ${gpu.withheld}` : heldBy(at).length ? heldBy(at) : none()),
        "wraps",
      ],
    ],
    [...node.gpus.entries()],
  );
}
