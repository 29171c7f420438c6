// Draws the frame, and in it the page that the address names.

import { drawWith, h, patch, redraw } from "./lib/dom.js";
import { capital } from "./lib/format.js";
import { forgetUnshown, live, noteSize, refresh } from "./lib/live.js";
import { query } from "./lib/router.js";
import { auctionsPage } from "./pages/auctions.js";
import { clusterPage } from "./pages/cluster.js";
import { jobPage } from "./pages/job.js";
import { jobsPage } from "./pages/jobs.js";
import { nodePage } from "./pages/node.js";
import { peoplePage } from "./pages/people.js";
import { submitPage } from "./pages/submit.js";
import { empty, icon, loading, prose } from "./parts/basics.js";
import { overlays } from "./parts/overlays.js";

const LOGO = new URL("icon.svg", import.meta.url).href;
const SECTIONS = { Cluster: "/", Jobs: "/jobs", Auctions: "/auctions", People: "/people" };
const PAGES = [
  [/^\/$/, "Cluster", clusterPage],
  [/^\/nodes\/(.+)$/, "Cluster", nodePage],
  [/^\/jobs$/, "Jobs", jobsPage],
  [/^\/jobs\/([^/]+)(?:\/(\w+))?$/, "Jobs", jobPage],
  [/^\/auctions$/, "Auctions", auctionsPage],
  [/^\/people$/, "People", peoplePage],
  [/^\/submit$/, "Submit", submitPage],
];
let wasAway = false;

function app() {
  const { data: session, error } = live("/session", { pace: 0 });
  if (session) noteSize(session.census);
  if (wasAway && !error) refresh();
  wasAway = Boolean(error);
  const [pattern, section, page] = PAGES.find(([each]) => each.test(location.pathname)) ?? [];
  let content;
  if (error?.code === "no_token") content = locked();
  else if (!page) content = empty("There is no such page", h("a", { href: "/" }, "Go to the cluster"));
  else if (!session) content = error ? "" : loading();
  else
    content = page({ session, query: query(), path: location.pathname.match(pattern).slice(1).map(decoded) });
  return [
    h("button.skip", { onclick: () => document.querySelector("main").focus() }, "Skip to the content"),
    topBar(section, session, error),
    error?.passes && outage(error, session),
    h(
      "main",
      { tabindex: -1, class: error?.passes && "stale" },
      h(".page", { key: page?.name ?? "" }, content),
    ),
    overlays(),
  ];
}

function decoded(part) {
  try {
    return part && decodeURIComponent(part);
  } catch {
    return part;
  }
}

function topBar(section, session, error) {
  const links = Object.entries(SECTIONS).map(([name, href]) =>
    h("a", { href, "aria-current": name === section && "page" }, name),
  );
  return h(
    "header.top",
    h("a.brand", { href: "/" }, h("img", { src: LOGO, alt: "", width: 22, height: 22 }), "Bidwire"),
    h("nav", { "aria-label": "Sections" }, links),
    session &&
      h(
        "span.who",
        { title: `${session.cluster}, version ${session.census.version}`, class: error && "away" },
        h("bdi", session.identity),
        session.admin && h("span.tag", "admin"),
      ),
    h("button.plain", { "aria-label": "Switch between light and dark", onclick: switchTheme }, icon("theme")),
    h("a.button.primary", { href: "/submit" }, icon("plus"), "New job"),
  );
}

function outage(error, session) {
  const advice =
    error.code === "no_server"
      ? "Start it again, and open the address that it prints."
      : "Running tasks go on. This page keeps trying, and `bidwire doctor` says more.";
  return h(
    ".outage",
    { role: "alert" },
    h("strong", error.code === "no_server" ? "The dashboard has stopped." : "The cluster does not answer."),
    h("span", prose(`${capital(error.message)}. ${advice}`), session && " Below is what was last known."),
  );
}

const locked = () =>
  empty(
    "This page needs its token",
    prose("Open the whole address that `bidwire web` printed. Each start has a new one."),
  );

function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const next = (localStorage.getItem("theme") || system) === "dark" ? "light" : "dark";
  localStorage.setItem("theme", next === system ? "" : next);
  redraw();
}

addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (event.key === "/" && search && !event.target.closest("input, textarea, select, dialog")) {
    event.preventDefault();
    search.focus();
  }
});

drawWith(() => {
  document.documentElement.dataset.theme = localStorage.getItem("theme") ?? "";
  patch(document.getElementById("app"), app());
  forgetUnshown();
  document.title = [document.querySelector("h1")?.textContent, "Bidwire"].filter(Boolean).join(" · ");
});
