// What each ranker says of each node, and why the others were not asked.

import { h, redraw } from "../../lib/dom.js";
import { capital, plural } from "../../lib/format.js";
import { prose } from "../../parts/basics.js";

const EXCLUDED = -1;
const MOST_NODES = 8;
const NAMES = { max_usage: "Capacity", min_version: "Version", previous_executions: "Earlier attempts" };
let chosen = null;

const rankerName = (ranker) => NAMES[ranker] ?? capital(ranker.replaceAll("_", " "));

export function verdicts({ bidders }, { verdicts: all, excluded }) {
  const asked = new Map(bidders.map((each) => [each.node, each]));
  const nodes = all
    .toSorted((a, b) => asked.has(b.node) - asked.has(a.node) || (asked.has(a.node) ? 0 : b.total - a.total))
    .slice(0, MOST_NODES);
  if (!nodes.length) return h("p.footnote", "The nodes of this auction have left the cluster.");
  const rankers = Object.keys(nodes[0].ranks).filter((ranker) => ranker !== "random");
  const focus = nodes.find((each) => each.node === chosen) ?? nodes[0];
  const classOf = (node) =>
    [node === focus && "focus", !asked.has(node.node) && "unasked"].filter(Boolean).join(" ");
  const choose = (node) => () => {
    chosen = node.node;
    redraw();
  };
  const role = (node) =>
    asked.get(node.node)?.tasks_won
      ? "won"
      : asked.has(node.node)
        ? "asked"
        : node.total === EXCLUDED
          ? "excluded"
          : "not asked";
  const title = (node) =>
    h(
      "th",
      { scope: "col", class: classOf(node) },
      h(
        "button",
        { onclick: choose(node), "aria-pressed": String(node === focus) },
        h("bdi", node.node),
        h("small", role(node)),
      ),
    );
  const cell = (node, rank, reason, isTelling) =>
    h(
      "td",
      { class: classOf(node), title: reason, onclick: choose(node) },
      h(
        "span.points",
        { class: rank === EXCLUDED ? "against" : isTelling && "ahead" },
        rank === EXCLUDED ? "✕" : rank || "·",
      ),
    );
  const line = (ranker) => {
    const least = Math.min(...nodes.map((node) => node.ranks[ranker]).filter((rank) => rank !== EXCLUDED));
    return h(
      "tr",
      h("th", { scope: "row" }, rankerName(ranker), h("small", prose(focus.rank_reasons[ranker]))),
      nodes.map((node) =>
        cell(node, node.ranks[ranker], node.rank_reasons[ranker], node.ranks[ranker] > least),
      ),
      h("td.said", prose(capital(focus.rank_reasons[ranker]))),
    );
  };
  const changed = nodes.filter((node) => asked.has(node.node) && asked.get(node.node).rank !== node.total);
  return [
    h(
      ".scroller",
      h(
        "table.matrix",
        h(
          "thead",
          h(
            "tr",
            h("td"),
            nodes.map(title),
            h("th.said", { scope: "col" }, "Reasons for ", h("bdi", focus.node)),
          ),
        ),
        h("tbody", rankers.map(line)),
        h(
          "tfoot",
          h(
            "tr",
            h("th", { scope: "row" }, "Rank"),
            nodes.map((node) => cell(node, node.total, node.reason)),
            h("td.said", standing(focus, asked)),
          ),
        ),
      ),
    ),
    changed.length > 0 &&
      h(
        "p.footnote",
        `These are today's verdicts. In the auction, ${changed.map((node) => `${node.node} ranked ${asked.get(node.node).rank}`).join(" and ")}.`,
      ),
    excluded.length > 0 &&
      h(
        "ul.causes",
        { "aria-label": "Excluded nodes" },
        excluded
          .slice(0, 6)
          .map(({ count, reason, examples }) =>
            h(
              "li",
              h("b", `${plural(count, "node")} excluded`),
              h("span", prose(reason)),
              h("bdi.faint", examples.slice(0, 3).join(", "), count > 3 && ", …"),
            ),
          ),
      ),
  ];
}

function standing(node, asked) {
  if (asked.has(node.node)) return "";
  return node.total === EXCLUDED
    ? "One ✕ rules a node out"
    : "It took no tasks or had no room then, or others ranked higher or cost less";
}
