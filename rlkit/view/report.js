// Draws the report from its data. Text from a dump reaches the page only as text nodes and `title`s.
"use strict";
const byId = (id) => document.getElementById(id);
const { about, findings, rows: packed, details } = JSON.parse(byId("data").textContent);
const FIELDS = ["entry", "file", "line", "id", "tags", "version", "members", "turns", "sampled", "reward", "spread", "codes"];
const rows = packed.map((values) => Object.fromEntries(FIELDS.map((name, i) => [name, values[i]])));
const PAGE = 15;

// Control and direction characters are spelled out, so that they can't hide or reorder what is around them.
const visible = (text) =>
  text.replace(/[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g, (c) => `\\u${c.charCodeAt(0).toString(16).padStart(4, "0")}`);
const number = (value) =>
  value === null || value === undefined ? "–"
  : Math.abs(value) >= 1e5 && Math.abs(value) < 1e12 ? Math.round(value).toLocaleString("en")
  : Math.abs(value) >= 1000 && Math.abs(value) < 1e5 ? value.toLocaleString("en")
  : String(Number(value.toPrecision(6)));
const percent = (share) => (share > 0.99 && share < 1 ? ">99%" : share > 0 && share < 0.01 ? "<1%" : `${Math.round(100 * share)}%`);
const place = ({ file, line }) => (line === null ? file : `${file}:${line}`);

function make(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) if (child) node.append(typeof child === "string" ? visible(child) : child);
  return node;
}

function drawTotals() {
  const s = about.statistics;
  byId("inputs").textContent = visible(about.inputs);
  const totals = {
    groups: s.groups, episodes: s.episodes, "mean reward": s.reward?.mean,
    "give no gradient": s.groups ? percent(s.share_without_gradient) : null,
    "sampled tokens": s.sampled_tokens, "trained tokens": s.trained_tokens, "trained twice": s.repeated_tokens,
    "cut turns": s.cut_turns, "rollout errors": about.rollout_errors, "skipped records": about.skipped,
  };
  for (const [name, value] of Object.entries(totals)) {
    byId("totals").append(make("div", {}, make("dt", {}, name), make("dd", {}, typeof value === "string" ? value : number(value))));
  }
  const sampled = Object.keys(details).length;
  byId("coverage").textContent =
    `Statistics and plots cover all ${number(s.groups)} groups that load. ` +
    (rows.length < s.groups ? `The table lists a sample of ${number(rows.length)}. ` : "") +
    (sampled < s.groups ? `Conversations cover a sample of ${number(sampled)}. Sampling favours groups with findings.` : "");
  byId("sampled").parentElement.hidden = sampled === s.groups;
}

function drawFindings() {
  if (!findings.length) byId("findings").append(make("p", { className: "good" }, "None."));
  for (const [code, count] of about.counts) {
    const listed = findings.flatMap((finding, i) => (finding.code === code ? [[finding, i]] : []));
    const { severity } = listed[0][0];
    const items = listed.map(([finding, i]) =>
      make("li", {}, make("a", { href: `#finding-${i}` }, place(finding)), " ", make("code", {}, finding.path), ` ${finding.message}`));
    const heading = make("summary", {}, make("b", { className: severity }, `${severity} ${code}`), ` × ${number(count)}`,
      count > listed.length && `, of which the first ${listed.length} are listed`);
    byId("findings").append(make("details", { open: findings.length <= 12 }, heading, make("ul", {}, items)));
  }
}

const COLUMNS = [
  ["entry", "place"], ["id", "id"], ["tags", "tags"], ["version", "version"], ["members", "members"], ["turns", "turns"],
  ["sampled", "sampled tokens"], ["reward", "mean reward"], ["spread", "reward spread"], ["codes", "findings"],
].filter(([field]) => field === "entry" || rows.some((row) => row[field] !== null && row[field] !== ""));
const kindOf = (field) => (["entry", "id", "tags", "codes"].includes(field) ? "words" : "number");
const view = { field: "entry", direction: 1, start: 0 };

function drawTable() {
  const wanted = byId("filter").value.toLowerCase(), sampledOnly = byId("sampled").checked;
  const { field, direction } = view, key = (row) => row[field] ?? -Infinity;
  const shown = rows
    .filter((row) => !sampledOnly || row.entry in details)
    .filter((row) => !wanted || `${place(row)} ${row.id} ${row.tags} ${row.codes}`.toLowerCase().includes(wanted))
    .sort((a, b) => direction * ((key(a) > key(b)) - (key(a) < key(b))));
  view.start = Math.max(0, Math.min(view.start, Math.floor((shown.length - 1) / PAGE) * PAGE));
  const page = shown.slice(view.start, view.start + PAGE);
  const cell = (row, name) =>
    name === "entry" ? make("a", { href: `#group-${row.entry}` }, place(row)) : kindOf(name) === "words" ? row[name] : number(row[name]);
  byId("rows").replaceChildren(...page.map((row) =>
    make("tr", {}, COLUMNS.map(([name]) => make("td", { className: kindOf(name) }, cell(row, name))))));
  byId("range").textContent = page.length ? `${number(view.start + 1)} to ${number(view.start + page.length)} of ${number(shown.length)}` : "no groups";
  COLUMNS.forEach(([name], i) => (byId("headings").children[i].ariaSort = name !== field ? null : direction > 0 ? "ascending" : "descending"));
}

function setUpTable() {
  const redraw = (changes) => { Object.assign(view, { start: 0 }, changes); drawTable(); };
  for (const [field, label] of COLUMNS) {
    const onclick = () => redraw({ field, direction: view.field === field ? -view.direction : 1 });
    byId("headings").append(make("th", { scope: "col", className: kindOf(field) }, make("button", { onclick }, label)));
  }
  byId("filter").oninput = byId("sampled").onchange = () => redraw({});
  byId("previous").onclick = () => redraw({ start: view.start - PAGE });
  byId("next").onclick = () => redraw({ start: view.start + PAGE });
  drawTable();
}

function shaded(span, logprob) {
  span.style.setProperty("--surprise", Math.min(0.8, -logprob / 6).toFixed(2));
  return span;
}

function drawAction({ action, masked }) {
  const spans = action.map(([id, text, logprob]) => {
    const title = id === null ? "" : `id ${id}, logprob ${logprob ?? "not recorded"}`;
    return shaded(make("span", { title }, text.replaceAll("\n", "↵\n")), logprob);
  });
  let current = -1;
  const point = (i) => {
    spans[current]?.classList.remove("current");
    spans[(current = i)].classList.add("current");
    byId("readout").textContent = `${JSON.stringify(spans[i].textContent)}  ${spans[i].title}`;
  };
  const onkeydown = (event) => {
    const step = { ArrowRight: 1, ArrowLeft: -1 }[event.key];
    if (step && spans[current + step]) { event.preventDefault(); point(current + step); }
  };
  const onmouseover = ({ target }) => spans.includes(target) && point(spans.indexOf(target));
  return make("div", { className: `text action${masked ? " masked" : ""}`, tabIndex: 0, onkeydown, onmouseover }, spans);
}

function drawBreak({ position, same, before, after }, t) {
  const cell = (token) => make("td", {}, token && (token[0] === null ? token[1] : `${token[0]} ${about.has_text ? JSON.stringify(token[1]) : ""}`));
  const lines = Array.from({ length: Math.max(before.length, after.length) }, (_, i) =>
    make("tr", { className: i < same ? "soft" : "warning" }, cell(before[i]), cell(after[i])));
  return make("div", { className: "break" }, make("b", { className: "warning" }, `Prefix break at position ${position}`),
    make("table", {}, make("tr", {}, make("th", {}, `turn ${t - 1} had`), make("th", {}, `turn ${t} has`)), lines));
}

const drawNotes = (notes) =>
  make("p", { className: "notes" }, Object.entries(notes).flatMap(([name, value]) => [make("b", {}, name), ` ${value}\n`]));

function drawMember(member, g) {
  const { advantage } = member;
  const turns = member.turns.map((turn, t) =>
    make("div", { className: "turn", id: `at-${g}-${t}`, tabIndex: -1 },
      make("b", {}, `Turn ${t}`), ` · reward ${number(turn.reward)}`,
      turn.masked && make("b", { className: "warning" }, " · masked, so not trained"), turn.cut && " · cut at the token limit",
      turn.prefix_break && drawBreak(turn.prefix_break, t),
      make("div", { className: "text prompt" }, turn.prompt), drawAction(turn), drawNotes(turn.notes)));
  return make("article", { id: `at-${g}`, tabIndex: -1 },
    make("h3", {}, `Member ${g}`), `reward ${number(member.total)} · `,
    make("b", { className: advantage > 0 ? "good" : advantage < 0 ? "bad" : "" }, `advantage ${advantage > 0 ? "+" : ""}${number(advantage)}`),
    member.stop_reason && ` · ${member.stop_reason}`, member.final_reward !== 0 && ` · final reward ${number(member.final_reward)}`,
    drawNotes(member.notes), turns, member.final_ob && make("div", { className: "turn text prompt" }, member.final_ob));
}

function drawDetail(entry) {
  const row = rows.find((each) => each.entry === entry), own = findings.filter((each) => each.entry === entry);
  const detail = details[entry], where = row ?? own[0];
  if (!where) return;
  const tokens = detail?.members.flatMap((member) => member.turns).reduce((sum, turn) => sum + turn.action.length, 0);
  const legend = [0, -1, -2, -3, -5].map((value) => shaded(make("span", { className: "swatch" }, String(value)), value));
  const missing = own.some((each) => each.severity === "error") || where.line === null
    ? "Nothing loads from here, so there is no conversation to show."
    : `This group is not in the sample. To see it, run rlkit show on its file with --line ${where.line}.`;
  byId("detail").replaceChildren(make("div", {},
    make("h2", {}, `${place(where)} `, row?.id && make("span", { className: "soft" }, row.id)),
    own.map((each) => make("p", {}, make("b", { className: each.severity }, each.code), " ", make("code", {}, each.path), ` ${each.message}`)),
    !detail ? make("p", { className: "soft" }, missing) : [
      drawNotes(detail.notes),
      make("p", { className: "soft" }, "Sampled tokens are shaded by logprob: ", legend, ". Hover over one, or use Tab and the arrow keys, for its value."),
      make("div", { className: `members scroll${tokens > 10000 ? " long" : ""}` }, detail.members.map(drawMember)),
      make("p", { id: "readout", className: "text", ariaLive: "polite" }),
    ]));
}

function follow() {
  const [, kind, index] = location.hash.match(/^#(group|finding)-(\d+)$/) ?? [];
  const finding = kind === "finding" ? findings[index] : null;
  if (!finding && kind !== "group") return false;
  drawDetail(finding ? finding.entry : Number(index));
  const [, g, , t] = finding?.location ?? [];
  const target = byId(`at-${g}-${t}`) ?? byId(`at-${g}`);
  target?.classList.add("target");
  (target ?? byId("detail")).focus({ preventScroll: true });
  (target ?? byId("detail")).scrollIntoView({ block: target ? "center" : "start" });
  return true;
}

drawTotals();
drawFindings();
setUpTable();
addEventListener("hashchange", follow);
addEventListener("click", ({ target }) => target.hash && target.hash === location.hash && follow());
if (!follow()) drawDetail(rows.find((row) => row.entry in details)?.entry);
