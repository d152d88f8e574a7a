// The sections of the page, from the data that data.py describes.

const page = JSON.parse(find("#data").textContent);
const STATES = { tuned: "tuned", untuned: "not tuned", fixed: "one schedule" };
const STATUSES = { wrong: "Wrong output", crashed: "Crashed", timeout: "Timed out", build_error: "Did not build" };
const MOST_DOTS = 1500;
const SUSPECT_SLOWNESS = 1.5; // of kernels inside their models, over their trials
const SHORTEST_SUSPECT = 1e-3; // seconds a model; below it, the cost of a call explains as much

const time = (item) => item.seconds;
const slowestFirst = (a, b) => b.seconds - a.seconds;
const tasks = new Map(page.tasks.map((task) => [task.id, task]));
const variants = new Map();
const kernelsOf = grouped(page.kernels, (kernel) => kernel.variant);
for (const task of page.tasks) {
  for (const variant of task.variants) {
    const kernels = kernelsOf.get(variant.id) ?? [];
    variants.set(variant.id, Object.assign(variant, { task, kernels, total: sum(kernels, time) }));
    for (const kernel of kernels) kernel.variant = variant;
  }
  task.variants.sort((a, b) => b.total - a.total);
  task.kernels = task.variants.flatMap((variant) => variant.kernels);
  task.seconds = sum(task.kernels, time);
}
const total = sum(page.kernels, time), hasManyModels = page.models.length > 1;

const modelName = (number) => isolated(page.models[number]);
const taskLink = (task) => html("a", { href: `#task-${task.id}` }, isolated(task.description));
const gain = (variant) => (variant?.trials.default_s && variant.seconds ? variant.trials.default_s / variant.seconds : 0);
const timeOf = (kernels) => (kernels.some((k) => k.timed === "estimate") ? "~" : "") + latency(sum(kernels, time));
const tunedOf = (kernels) => {
  const count = (state) => kernels.filter((kernel) => kernel.variant.state === state).length;
  return [count("tuned"), count("tuned") + count("untuned")];
};

function showFigures() {
  const { past, future, floor_s } = page.curve, before = past[0][1], [spent, now] = past.at(-1), last = future.at(-1);
  const trials = sum(page.tasks, (task) => task.trials), failed = sum(page.causes, (cause) => cause.trials);
  const [tuned, tunable] = tunedOf(page.kernels);
  const ofOneRun = page.by_size.length ? "of the mean request" : "of one run";
  const figures = [
    ["Latency", timeOf(page.kernels), hasManyModels ? `summed over ${page.models.length} models` : ofOneRun],
    ["Gain from trials", trials ? `${(before / now).toFixed(2)}×` : "–", trials ? `from about ${latency(before)}` : "none yet"],
    [`After ${duration(last.budget_s)} more`, latency(last.expected_s), `${latency(last.low_s)} to ${latency(last.high_s)}`],
    ["Floor", latency(floor_s), `${whole((100 * floor_s) / now)}% of the latency`],
    ["Trials", whole(trials), `in ${duration(spent)}; ${whole(failed)} failed`],
    ["Kernels tuned", whole(tuned), `of ${whole(tunable)} that can be`],
  ];
  for (const [name, value, note] of figures) {
    find("#figures").append(html("div", {}, html("dt", {}, name), html("dd", {}, value, html("small", {}, note))));
  }
}

function warnIfBusy() {
  const tried = page.kernels.filter((kernel) => kernel.timed === "model" && kernel.variant.seconds);
  const slowness = sum(tried, time) / sum(tried, (kernel) => kernel.variant.seconds);
  find("#busy").hidden = !(slowness > SUSPECT_SLOWNESS && sum(tried, time) > SHORTEST_SUSPECT * page.models.length);
  find("#busy").append(`The tuned kernels took ${slowness.toFixed(1)}× as long as in their trials. `,
    "If the machine was busy, write the report again when it is idle.");
}

function showRoofline() {
  const inUse = [...variants.values()].filter((variant) => variant.kernels.length);
  const dots = inUse.filter((variant) => variant.flops && variant.nbytes).map((variant) => {
    const { task, kernels, state, flops, nbytes, total: seconds } = variant, rate = sum(kernels, (k) => k.flops) / seconds;
    const lines = [
      kernels[0].name + (kernels.length > 1 ? ` and ${kernels.length - 1} more` : ""),
      task.description,
      `${timeOf(kernels)}, ${rounded(rate / 1e9)} GFLOP/s, ${STATES[state]}`,
    ];
    return { intensity: flops / nbytes, rate, seconds, state, lines, link: `#task-${task.id}` };
  }).sort(slowestFirst).slice(0, MOST_DOTS);
  if (dots.length < inUse.length) {
    find("#roofline-rest").textContent = `The dots cover ${percent(sum(dots, time) / total)} of the time.`;
  }
  chart(find("#roofline .chart"), (width) => rooflinePlot(width, dots, page.peaks));
}

function showTradeOff(figure, trade) {
  const choose = (point) => figure.querySelector(".advice").replaceChildren(
    "Tune and compile with ", html("code", {}, `--tolerance ${point.flag}`),
    ` for about ${latency(point.seconds)}, which is ${point.speedup.toFixed(2)}× as fast as float32.`);
  chart(figure.querySelector(".chart"), (width) => tradePlot(width, trade, choose));
}

function showKernels() {
  const slowest = largest(page.kernels, time);
  const rate = (k) => k.flops / k.seconds / 1e9, distance = (k) => (k.limit_s ? k.seconds / k.limit_s : 0);
  const executed = (k) => (k.executed_flops < k.flops ? ` (${rounded(k.executed_flops / k.seconds / 1e9)})` : "");
  const name = (k) => [isolated(k.name), k.nodes.length ? html("small", {}, "+ ", listed(k.nodes, isolated, 2)) : ""];
  const state = ({ variant }) => html("span", { class: `state ${variant.state}`, title: variant.basis }, STATES[variant.state]);
  const columns = [
    { title: "Kernel", isText: true, value: (k) => k.name, cell: name },
    { title: "Time", value: time, cell: (k) => timeOf([k]) },
    { title: "Share", value: time, cell: (k) => [percent(k.seconds / total), bar(k.seconds / slowest)] },
    hasManyModels && { title: "Model", isText: true, value: (k) => page.models[k.model], cell: (k) => modelName(k.model) },
    { title: "Task", isText: true, value: (k) => k.variant.task.description, cell: (k) => taskLink(k.variant.task) },
    { title: "GFLOP/s", value: rate, cell: (k) => (rate(k) ? rounded(rate(k)) + executed(k) : "–") },
    { title: "Of limit", value: distance, cell: (k) => (distance(k) ? `${distance(k).toFixed(1)}×` : "–") },
    { title: "State", isText: true, value: (k) => STATES[k.variant.state], cell: state },
  ];
  const texts = (k) => [k.name, ...k.nodes, page.models[k.model], k.variant.task.description, k.variant.task.id];
  const search = { hint: "Search nodes, models and tasks", texts };
  table(find("#kernels .table"), page.kernels, columns.filter(Boolean), { sortBy: "Time", search });
}

function showVariant(holder, variant) {
  const { trials, kernels } = variant, template = page.templates[variant.template], plot = html("div", { class: "chart" });
  const sample = trials.points.length < trials.count ? ` ${whole(trials.points.length)} of ${whole(trials.count)} are drawn.` : "";
  const failures = trials.failed ? " Red dots along the top failed." : "";
  const caption = `Each dot is a trial, and the line is the best so far. Once the line is flat, more trials gain little.${failures}${sample}`;
  const knobs = Object.entries(variant.knobs).map(([name, value]) =>
    html("tr", {}, html("td", {}, html("code", {}, name)), html("td", {}, html("b", {}, value)), html("td", { class: "quiet" }, template.knobs[name])));
  holder.replaceChildren();
  filled(holder, {}, [
    html("p", {}, kernels.length ? ["Kernels: ", ...listed(kernels, (k) => isolated(k.name), 2)] : "It runs as a part of a joint kernel."),
    trials.count ? html("figure", {}, plot, html("figcaption", {}, caption)) : "",
    html("p", { class: "advice" }, html("b", {}, variant.template), variant.seconds ? `, ${latency(variant.seconds)} alone. ` : ". ",
      variant.basis[0].toUpperCase() + variant.basis.slice(1), ".",
      variant.changes.length ? html("small", {}, `From the default: ${variant.changes.join(", ").replaceAll("->", "→")}`) : ""),
    html("p", { class: "caption" }, template.algorithm),
    html("div", { class: "scroll" }, html("table", { "aria-label": "Knobs" }, html("tbody", {}, knobs))),
  ]);
  if (trials.count) chart(plot, (width) => trialsPlot(width, trials));
}

function showTask(task) {
  const holder = html("div"), label = (v) => `${v.description} (${counted(v.trials.count, "trial")})`;
  const menu = html("select", { "aria-label": "Variant" }, task.variants.map((v) => html("option", {}, label(v))));
  menu.onchange = () => showVariant(holder, task.variants[menu.selectedIndex]);
  const others = task.trials - sum(task.variants, (variant) => variant.trials.count);
  const note = task.variants.length
    ? others && `${counted(others, "more trial")} had other layouts or fused steps.`
    : "This joint kernel was tried, and the models run its layers apart.";
  find("#task").replaceChildren(
    html("h3", {}, isolated(task.description)),
    html("div", { class: "quiet" }, html("code", {}, task.id), task.models.length ? " in " : "", listed(task.models, modelName)),
    task.variants.length > 1 ? menu : html("p", {}, task.variants.map(label)),
    holder,
    html("p", { class: "caption" }, note || ""),
  );
  if (task.variants.length) menu.onchange();
}

function showTasks() {
  let chosen = [...page.tasks].sort(slowestFirst)[0];
  const link = (task) => filled(taskLink(task), task === chosen ? { "aria-current": "true" } : {}, []);
  const leading = (task) => gain(task.variants[0]);
  const columns = [
    { title: "Task", isText: true, value: (task) => task.description, cell: link },
    { title: "Time", value: time, cell: (task) => (task.seconds ? timeOf(task.kernels) : "–") },
    { title: "Trials", value: (task) => task.trials, cell: (task) => whole(task.trials) },
    { title: "Gain", value: leading, cell: (task) => (leading(task) ? `${leading(task).toFixed(2)}×` : "–") },
  ];
  const texts = (task) => [task.id, task.description, ...task.models.map((number) => page.models[number]),
    ...task.kernels.flatMap((kernel) => [kernel.name, ...kernel.nodes])];
  const search = { hint: "Search tasks, nodes and models", texts };
  const redraw = table(find("#tasks .table"), page.tasks, columns, { sortBy: "Time", search, pageSize: 14 });
  function follow(hash) {
    const task = tasks.get(hash.replace(/^#task-/, ""));
    if (!task) return;
    showTask((chosen = task));
    redraw();
    find("#task").focus({ preventScroll: true });
    find("#task").scrollIntoView({ block: "nearest" });
  }
  showTask(chosen);
  follow(location.hash);
  addEventListener("hashchange", () => follow(location.hash));
  // A link to the address that is already shown changes no hash.
  addEventListener("click", ({ target }) => target.closest("a")?.hash === location.hash && follow(location.hash));
}

function showModels() {
  const models = [...grouped(page.kernels, (kernel) => kernel.model)].map(([number, kernels]) => {
    const own = page.tasks.filter((task) => task.models.includes(number));
    const shared = own.filter((task) => task.models.length > 1).length;
    return { number, kernels, seconds: sum(kernels, time), tasks: own.length, shared, tuned: tunedOf(kernels) };
  });
  const slowest = largest(models, time);
  table(find("#models .table"), models, [
    { title: "Model", isText: true, value: (m) => page.models[m.number], cell: (m) => modelName(m.number) },
    { title: "Latency", value: time, cell: (m) => [timeOf(m.kernels), bar(m.seconds / slowest)] },
    { title: "Kernels", value: (m) => m.kernels.length },
    { title: "Tuned", value: (m) => m.tuned[0], cell: (m) => m.tuned.join(" of ") },
    { title: "Tasks", value: (m) => m.tasks },
    { title: "Shared", value: (m) => m.shared },
  ], { sortBy: "Latency" });
  if (!hasManyModels) return;

  const shared = page.tasks.filter((task) => task.models.length > 1).sort(slowestFirst);
  if (!shared.length) return find("#sharing").append("These models share no task.");
  const groups = [...grouped(shared, (task) => task.models.join()).values()].map((group) =>
    ({ models: group[0].models, names: group[0].models.map((n) => page.models[n]), tasks: group, seconds: sum(group, time) }));
  const most = largest(groups, (group) => group.tasks.length);
  table(find("#sharing"), groups, [
    { title: "Models", isText: true, value: (g) => g.names.join(), cell: (g) => listed(g.models, modelName) },
    { title: "Tasks in common", isText: true, value: (g) => g.tasks[0].description, cell: (g) => listed(g.tasks, taskLink, 2) },
    { title: "Count", value: (g) => g.tasks.length, cell: (g) => [whole(g.tasks.length), bar(g.tasks.length / most)] },
    { title: "Time", value: time, cell: (g) => (g.seconds ? timeOf(g.tasks.flatMap((task) => task.kernels)) : "–") },
  ], { sortBy: "Count", search: { hint: "Search models", texts: (g) => g.names } });
}

function showFailures() {
  const most = largest(page.causes, (cause) => cause.trials), status = (c) => STATUSES[c.status] ?? c.status;
  table(find("#failures .table"), page.causes, [
    { title: "Cause", isText: true, value: status, cell: (c) => [html("b", {}, status(c)), html("small", {}, isolated(c.example))] },
    { title: "Tasks", isText: true, value: (c) => String(c.tasks.length), cell: (c) => listed(c.tasks, (id) => taskLink(tasks.get(id)), 2) },
    { title: "Trials", value: (c) => c.trials, cell: (c) => [whole(c.trials), bar(c.trials / most)] },
  ], { sortBy: "Trials" });
}

showFigures();
warnIfBusy();
chart(find("#latency .chart"), (width) => latencyPlot(width, page.curve));
const plotted = page.by_size.filter((entry) => !Object.keys(entry.phases).length);
document.querySelectorAll("#sizes .chart").forEach((holder, at) => chart(holder, (width) => sizePlot(width, plotted[at])));
document.querySelectorAll("#errors figure").forEach((figure, at) => showTradeOff(figure, page.trade_offs[at]));
showRoofline();
showKernels();
showModels();
if (page.causes.length) showFailures();
showTasks();
