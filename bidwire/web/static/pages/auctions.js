// Auctions as they happen, or those of one job: a feed, and beside it the one that is chosen.

import { url } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { capital, clock, number, plural, shortId } from "../lib/format.js";
import { live } from "../lib/live.js";
import { go, here, jobUrl } from "../lib/router.js";
import { card, empty, heading, icon, prose, shown } from "../parts/basics.js";
import { auctionView, DECIDERS, winnersOf } from "./auction/auction.js";

const PAGE = 40;
const FOLLOW = { auction: null, time: null, until: null };
const SPARK_BIDDERS = 6;

export function auctionsPage({ query }) {
  const { job, until } = query;
  const feed = live(url("/auctions", { job, until, limit: PAGE }), {
    every: until ? false : 1000,
    pace: 150,
    series: `auctions ${job}`,
  });
  const auctions = feed.data?.auctions ?? [];
  const latest = auctions.find((each) => each.decided_by !== "open") ?? auctions[0];
  const listed = query.auction ? auctions.find((each) => each.id === query.auction) : latest;
  const kept =
    query.auction &&
    live(url(`/auctions/${encodeURIComponent(query.auction)}`, { time: query.time }), { every: 10_000 });
  const isLive = !query.auction && !until;
  const about = job
    ? h(
        "span",
        "Of ",
        h(
          "a",
          { href: jobUrl(auctions[0]?.job ?? encodeURIComponent(job)) },
          h("bdi", auctions[0]?.job_name || shortId(job)),
        ),
        " · ",
        h("a", { href: "/auctions" }, "show all jobs"),
      )
    : "The best-ranked nodes with room are asked to bid. Among equals in rank, the lowest price wins.";
  const control = isLive
    ? latest && [h("span.live", "Live"), h("a.button", { href: pin(latest) }, icon("pause"), "Hold")]
    : h("a.button", { href: here(FOLLOW) }, icon("play"), "Follow live");
  return [
    heading("Auctions", about, control),
    shown(feed, ({ gaps }) =>
      auctions.length || kept
        ? h(
            ".auctions",
            list(auctions, listed, gaps),
            h(".stack.chosen", listed ? auctionView(listed) : shown(kept, auctionView)),
          )
        : card("", "", nothing(job, gaps)),
    ),
  ];
}

const pin = ({ id, time }) => here({ auction: id, time });

function nothing(job, gaps) {
  const missing = gaps.map((gap) => ` ${capital(gap)}.`);
  return job
    ? empty(
        "No auction of this job is on record",
        "Nodes are asked only once one has room. ",
        h("a", { href: jobUrl(encodeURIComponent(job)) }, "The job's page"),
        " says more.",
        missing,
      )
    : empty(
        "No auctions yet",
        h("a", { href: "/submit" }, "Submit a job"),
        prose(", or run `bidwire run -- echo hello`, and watch the nodes bid."),
        missing,
      );
}

/** A bar for each bidder, as high as its price. */
function spark({ bidders }) {
  const shownBidders = bidders.slice(0, SPARK_BIDDERS);
  const prices = shownBidders.map((each) => each.price ?? 0);
  const [low, high] = [Math.min(...prices, 0), Math.max(...prices, 0)];
  const bar = (each) =>
    h("i", {
      class: each.tasks_won ? "won" : /declined|no_reply/.test(each.answer) && "refused",
      style: { height: `${each.price === null ? 15 : 25 + (75 * (each.price - low)) / (high - low || 1)}%` },
    });
  return h("span.spark", { "aria-hidden": "true" }, shownBidders.map(bar));
}

function list(auctions, chosen, gaps) {
  const entry = (auction) => {
    const winners = winnersOf(auction);
    const outcome = winners.length > 1 ? plural(winners.length, "node") : winners[0]?.node;
    return h(
      "a.entry",
      { key: auction.id, href: pin(auction), "aria-current": auction === chosen && "true" },
      h("bdi.name", auction.job_name || shortId(auction.job)),
      h("time", clock(auction.time)),
      h("span.outcome", outcome && [h("bdi", outcome), " · "], DECIDERS[auction.decided_by].short),
      spark(auction),
    );
  };
  const onkeydown = (event) => {
    const next =
      event.target[{ ArrowDown: "nextElementSibling", ArrowUp: "previousElementSibling" }[event.key]];
    if (!next?.matches("a.entry")) return;
    event.preventDefault();
    next.focus();
    go(next.getAttribute("href"), { replace: true });
  };
  return h(
    "section.card.feed",
    h("header", h("h2", "Latest"), h("span.faint", number(auctions.length))),
    h(
      "nav",
      { "aria-label": "Auctions", onkeydown },
      auctions.map(entry),
      gaps.map((gap) => h("p.faint", `${capital(gap)}.`)),
    ),
    auctions.length > 1 &&
      h(
        "footer.pager",
        h("a", { href: here({ ...FOLLOW, until: auctions.at(-1).time }) }, "Earlier auctions"),
      ),
  );
}
