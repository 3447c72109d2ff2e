// The report on a job.
"use strict";

const series = data.series;
const worst = data.findings[0];
const gradeOf = (finding) => ({ numeric: finding.grade, slow: "slowdown", hang: "hang" })[finding.kind];
const percent = (share) => `${share < 0.01 ? brief(100 * share) : Math.floor(100 * share)}%`;

const CHECKS = {
  statistics: "each rank's gradients and activations, against its peers'",
  replica: "weights that ranks must hold alike, bit for bit",
  conservation: "what collectives deliver, against what they were given",
  recompute: "a sample of operations, run again",
  checkpointing: "layers that activation checkpointing runs twice",
  pace: "each rank's waits, against its peers'",
};

// The colour scale's range, as a log2. A pixel shows the most extreme of many ranks, so a large job's noise needs a wider scale.
function fullScaleOf(grid) {
  if (!grid) return 2;
  const sizes = cellsOf(grid).filter((code) => code !== NO_DATA).map((code) => Math.abs(code - ZERO)).sort();
  const usual = sizes[sizes.length >> 1] / 16;
  return Math.max(2, Math.min(7, Math.round(2.5 * usual * Math.log2(1 + grid.y.size / 300))));
}
const fullScale = fullScaleOf(series?.gradient.grid);

const LAYERS = {
  gradient: {
    name: "Gradient norm",
    key: [["odd", `${2 ** fullScale} times its peers' or more`], ["low", `1/${2 ** fullScale} or less`]],
    strength: (value) => Math.sign(value) * (value / 16 / fullScale) ** 2,
    describe: (value) => `${Math.abs(value) < 126 ? "" : value > 0 ? "over " : "under "}${brief(2 ** (value / 16))} times its peers' gradient norm`,
  },
  replica: {
    name: "Replicas",
    key: [["odd", "its replicas differ from the majority's"]],
    strength: (value) => value,
    describe: (value) => (value > 0 ? "its replicas differ" : "its replicas agree"),
  },
  wait: {
    name: "Lateness",
    key: [["odd", "late by a fifth of the step or more"], ["low", "as early"]],
    strength: (value) => value / 20,
    describe: (value) => `${value < 0 ? "earlier" : "later"} than its peers by ${Math.abs(value)}% of the step`,
  },
};

function facts() {
  const isCharged = worst?.rank != null && worst.component !== "software";
  const device = [worst?.gpu_uuid, data.gpu_model, worst?.pci_address].filter(Boolean).join(", ");
  const saved = data.resume_from;
  return [
    [worst?.component === "gpu" ? "Device" : "Where", isCharged ? `rank ${worst.rank} on node ${worst.node_id}${device && ": " + device}` : "no device is charged"],
    worst && ["First seen", `step ${worst.first_step}, at ${worst.site}`],
    ["Last clean step", String(data.last_clean_step ?? "none")],
    ["Last clean checkpoint", saved ? `${saved.paths[0]}${saved.omitted ? ` and ${saved.omitted.paths} more` : ""}, before step ${saved.step}`
      : data.checkpoints.length ? "none is cleared" : "none was saved while watched"],
    data.ruled_out && ["Ruled out", data.ruled_out],
    worst && ["Runbook", runbookLink(worst.runbook)],
  ].filter(Boolean);
}

function showRanks() {
  const body = el("div");
  const marks = data.findings.filter((finding) => finding.attempt === data.attempt).map((finding) => ({
    first: finding.first_step,
    last: Math.max(finding.first_step, finding.last_step),
    bottom: finding.rank ?? 0,
    top: finding.rank ?? series.ranks.size - 1,
    label: `${finding.rank === null ? "no single rank" : "rank " + finding.rank}: ${gradeOf(finding)} at step ${finding.first_step}`,
  }));
  const rows = {
    name: "rank",
    isTall: series.ranks.size > 8,
    tick: (rank) => rank.toLocaleString("en"),
    describe(row) {
      const node = data.nodes.findLast(([from]) => from <= row * series.ranks.width)?.[1];
      return spanOf(series.ranks, row, "rank") + (node ? ` (${node})` : "");
    },
  };
  const show = (name) => {
    for (const button of buttons) button.setAttribute("aria-pressed", button.value === name);
    body.replaceChildren(el("div", { class: "key" },
      marks.length > 0 && swatch("border: 3px solid var(--bad)", "a finding"),
      LAYERS[name].key.map(([tone, text]) => swatch(`background: var(--${tone})`, text)),
      swatch("background: var(--pink)", "NaN or Inf"),
      swatch("background: repeating-linear-gradient(135deg, var(--dim) 0 1px, transparent 1px 5px)", "no evidence")));
    heatMap(body, series[name].grid ?? { x: series.steps, y: series.ranks, cells: "", bytes: new Uint8Array(series.steps.bins * series.ranks.bins) },
      LAYERS[name], rows, marks);
  };
  const buttons = Object.entries(LAYERS).map(([name, layer]) =>
    el("button", { value: name, disabled: !series[name].grid && "", onclick: () => show(name) }, layer.name));
  main.append(el("section", { id: "ranks" },
    el("div", { class: "bar" }, el("h2", {}, `Ranks and steps${data.attempts > 1 ? `, in attempt ${data.attempt + 1} of ${data.attempts}` : ""}`), buttons),
    body, note("Drag across or down to zoom, and double-click to go back. A wrong last bit leaves no trace in the colours.")));
  const telling = worst && worst.kind !== "numeric" ? "wait" : worst?.check === "replica" ? "replica" : "gradient";
  show([telling, ...Object.keys(LAYERS)].find((name) => series[name].grid) ?? telling);
}

function showHistograms(parent, ranks) {
  const edge = (bin) => (bin <= 0 ? "0" : brief(2 ** (2 * bin - 39)));
  const grids = ranks.map((rank) => [rank, series.histograms[rank]]).filter(([, grid]) => grid);
  const used = grids.flatMap(([, grid]) => [...cellsOf(grid)].flatMap((code, at) => (code > ZERO ? Math.floor(at / grid.x.bins) : [])));
  if (!used.length) return parent.append(section("Activation histograms", note("The job recorded no activations.")));
  const rows = {
    name: "magnitude",
    range: [Math.max(0, Math.min(...used) - 1) - 0.5, Math.min(31, Math.max(...used) + 1) + 0.5],
    tick: (bin) => (bin <= 0 ? "0" : (2 ** (2 * bin - 39)).toExponential(0)),
    describe: (bin) => `from ${edge(bin)} to ${bin === 31 ? "any size" : edge(bin + 1)}`,
  };
  const scale = {
    colour: "low",
    strength: (value) => (value === 0 ? 0 : 0.12 + 0.88 * (value / 126) ** 4),
    describe: (value) => (value === 0 ? "none" : `about ${brief(100 * 10 ** ((value - 126) / 18))}% of the activations`),
  };
  for (const [rank, grid] of grids) {
    const title = `Activation histograms of rank ${rank}${rank === ranks[0] ? "" : ", a peer"}`;
    heatMap(parent.appendChild(section(title)), grid, scale, rows);
  }
}

function showRank(parent, rank) {
  parent.replaceChildren();
  const panels = [
    ["gradient", "Gradient norm", { canBeLog: true }, "The job recorded no gradients."],
    ["replica", "Replica divergence: the L2 distance from the majority", {}, "The job recorded no replicas that could be compared."],
    ["wait", "Time spent waiting in collectives, in ms", { unit: " ms" }, "The job recorded no times."],
  ];
  // Each panel takes its place before any chart measures its width.
  const boxes = panels.map(([name, title]) => parent.appendChild(el("section", { id: name }, el("h2", {}, title))));
  showHistograms(parent, [rank, series.example_peers[rank]]);
  if (parent.children.length === 5) parent.appendChild(boxes[2]).style.gridColumn = "1 / -1";
  panels.forEach(([name, , options, absence], i) => {
    const points = series[name].lines[rank];
    if (points) bandChart(boxes[i], points, series.steps, rank, options);
    else boxes[i].append(note(absence));
  });
}

function showCharted() {
  const body = el("div", { class: "pair" });
  const choice = el("select", { id: "rank", onchange: () => showRank(body, Number(choice.value)) },
    data.charted.map((rank) => el("option", { value: rank }, `rank ${rank}`)));
  if (data.charted.length > 1) main.append(el("p", {}, el("label", {}, "The charts below are of ", choice)));
  main.append(body);
  showRank(body, data.charted[0]);
}

function showFindings() {
  if (!worst) return;
  main.append(section("Findings",
    table(["Kind", "Step", "Where", "Charged to", "Check", "Seen", "Runbook"], data.findings.map((finding) => [
      gradeOf(finding),
      `${finding.first_step}${finding.attempt ? ` after restart ${finding.attempt}` : ""}`,
      finding.rank === null ? finding.sides : `rank ${finding.rank} on ${finding.node_id}`,
      finding.component,
      `${finding.check}, ${count(finding.events, "event")}`,
      [el("b", {}, finding.site), `: ${finding.detail}`],
      runbookLink(finding.runbook),
    ])),
    omitted(data, "findings", "sdcwatch analyze")));
}

function showCoverage() {
  const rows = Object.entries(CHECKS).map(([name, what]) => {
    const share = data.coverage[name];
    return [name, what, share ? [el("meter", { value: share.checked }), ` ${percent(share.checked)}`] : el("b", {}, "not checked"),
      share ? percent(1 - share.reachable) : ""];
  });
  const gaps = data.gaps.map((gap) => [words(gap.kind), gap.ranks,
    gap.first_step === null ? "" : `${gap.first_step} ${gap.last_step === null ? "on" : "to " + gap.last_step}`, gap.detail]);
  const unverified = (data.kernels?.unverified ?? []).map((kernel) => [kernel.name, percent(kernel.share), kernel.advice]);
  main.append(section("Coverage", table(["Check", "Compares", "Checked", "Out of reach"], rows),
      ...unverified.length ? [table(["Unverified kernel", "Share of the work", "Why, and what to do"], unverified)] : []),
    section("Gaps", gaps.length ? table(["Kind", "Ranks", "Steps", "What is missing"], gaps) : note("No evidence is missing."),
      omitted(data, "gaps", "sdcwatch analyze")));
}

function showCheckpoints() {
  if (!data.checkpoints.length) return;
  main.append(section("Checkpoints",
    table(["Before step", "State", "Path", "Why"], data.checkpoints.map((saved) => [String(saved.step), words(saved.state), saved.paths[0], saved.why])),
    omitted(data, "checkpoints", "sdcwatch checkpoint --json")));
}

showAnswer(`job ${data.job_id}, ${count(data.ranks, "rank")}, ${count(data.steps, "step")}`, facts());
if (series && canChart) showRanks();
showFindings();
if (series && canChart) showCharted();
else main.append(section("Charts", series ? noCharts() : note("The job recorded no step.")));
showCoverage();
showCheckpoints();
showRunbooks();
