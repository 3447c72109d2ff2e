// Helpers and sections that both reports share. Text reaches the page only as text nodes.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const main = document.querySelector("main");
const charts = [];

function el(tag, attributes, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (typeof value === "function") node[name] = value;
    else if (value != null && value !== false) node.setAttribute(name, value);
  }
  for (const child of children.flat(3)) if (child != null && child !== false) node.append(child);
  return node;
}

const words = (name) => name.replaceAll("_", " ");
const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const note = (...text) => el("p", { class: "dim" }, text);
const section = (title, ...body) => el("section", {}, el("h2", {}, title), body);
const swatch = (style, text) => el("span", {}, el("span", { class: "swatch", style }), text);

function brief(value) {
  const size = Math.abs(value);
  return size !== 0 && (size < 1e-3 || size >= 1e6) ? value.toExponential(1) : String(+value.toPrecision(3));
}

function table(headings, rows) {
  const line = (tag, cells) => el("tr", {}, cells.map((cell) => el(tag, { class: typeof cell === "string" && cell.length < 20 && "short" }, cell)));
  return el("div", { class: "scroll" }, el("table", {}, line("th", headings), rows.map((row) => line("td", row))));
}

function omitted(from, list, command) {
  const more = from.omitted?.[list];
  return more && note(`And ${more.toLocaleString("en")} more, which `, el("code", {}, command), " lists.");
}

function runbookLink(name) {
  const onclick = () => (document.getElementById(`runbook-${name}`).open = true);
  return name in data.runbooks ? el("a", { href: `#runbook-${name}`, onclick }, name) : name;
}

function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  for (const chart of charts) chart.restyle();
}

function showAnswer(subject, facts) {
  const dark = matchMedia("(prefers-color-scheme: dark)");
  dark.onchange = () => setTheme(dark.matches ? "dark" : "light");
  dark.onchange();
  const flip = () => setTheme(document.documentElement.dataset.theme === "dark" ? "light" : "dark");
  const steps = el("ol");
  for (const step of data.next) {
    const item = step.is_alternative ? steps.lastChild : steps.appendChild(el("li"));
    item.append(step.text, step.command ? el("code", {}, step.command) : "");
  }
  document.title = `${data.verdict}: ${subject}`;
  main.append(
    el("header", {},
      el("span", { class: "dim", id: "subject" }, `${subject} · sdcwatch ${data.version}, ${data.made_at}`),
      el("button", { id: "theme", onclick: flip }, "Light or dark")),
    el("section", { id: "answer", class: data.verdict },
      el("h1", {}, el("span", { id: "verdict" }, data.verdict), data.headline),
      el("div", {},
        el("dl", {}, facts.map(([name, value]) => [el("dt", {}, name), el("dd", {}, value)])),
        el("div", {}, el("h3", {}, "What to do now"), steps))));
}

function showRunbooks() {
  const books = Object.entries(data.runbooks).map(([name, text]) =>
    el("details", { id: `runbook-${name}` }, el("summary", {}, name), el("pre", {}, text)));
  if (books.length) main.append(section("Runbooks", books));
}
