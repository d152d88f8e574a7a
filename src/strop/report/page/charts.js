// Charts are drawn at the width that they have, so their text keeps its size in a narrow window.

const MARGIN = { left: 50, right: 14, top: 28, bottom: 40 };

// An axis has a title, ticks, and `share`, which says how far along it a value lies.
function linearAxis(title, most, size = 1) {
  const rough = most / size / 6, power = 10 ** Math.floor(Math.log10(rough));
  const step = size * power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const ticks = Array.from({ length: Math.floor(most / step + 1e-9) + 1 }, (_, number) => number * step);
  return { title, size, ticks, low: 0, high: most, share: (value) => value / most };
}

function logAxis(title, low, high, size = 1) {
  const decades = Math.log10(high / low), ticks = [];
  const factors = decades > 3.3 ? [1] : decades > 2 ? [1, 3] : decades > 0.9 ? [1, 2, 5] : [1, 1.5, 2, 3, 4, 5, 7];
  for (let power = Math.floor(Math.log10(low)); 10 ** power <= high; power++) {
    ticks.push(...factors.map((factor) => factor * 10 ** power).filter((tick) => low <= tick && tick <= high));
  }
  const share = (value) => Math.log10(value / low) / decades;
  return { title, size, ticks: decades > 0.45 ? ticks : evenTicks(low, high), low, high, share };
}

const evenTicks = (low, high) => linearAxis("", high - low).ticks.slice(1, 2).flatMap((step) =>
  Array.from({ length: 7 }, (_, number) => (Math.ceil(low / step) + number) * step).filter((tick) => tick <= high));

class Plot {
  constructor(width, height, x, y) {
    const right = width - MARGIN.right, bottom = height - MARGIN.bottom;
    this.x = (value) => MARGIN.left + x.share(value) * (right - MARGIN.left);
    this.y = (value) => bottom - y.share(value) * (bottom - MARGIN.top);
    this.root = svg("svg", { width, height, tabindex: 0, role: "img" });
    this.marks = [];
    const spelt = (tick, axis) => axis.spell?.(tick) ?? (tick / axis.size).toLocaleString("en", { maximumSignificantDigits: 4 });
    for (const tick of y.ticks) {
      this.line([[x.low, tick], [x.high, tick]], "grid");
      this.text(MARGIN.left - 7, this.y(tick) + 4, spelt(tick, y), "end");
    }
    for (const tick of x.ticks) {
      this.line([[tick, y.low], [tick, y.high]], "grid");
      this.text(this.x(tick), bottom + 16, spelt(tick, x), "middle");
    }
    this.text(0, 16, y.title, "start");
    this.text((MARGIN.left + right) / 2, height - 5, x.title, "middle");
    this.root.setAttribute("aria-label", `${y.title} against ${x.title}. The arrow keys step through the points.`);
    this.followPointerAndKeys();
  }

  text(x, y, text, anchor) {
    this.root.append(svg("text", { x, y, "text-anchor": anchor, class: "label" }, text));
  }

  line(points, kind) {
    const d = `M${points.map(([x, y]) => `${this.x(x).toFixed(1)} ${this.y(y).toFixed(1)}`).join("L")}`;
    this.root.append(svg("path", { d, class: kind }));
  }

  steps(points, kind) {
    this.line(points.flatMap(([x, y], at) => [[x, points[Math.max(at - 1, 0)][1]], [x, y]]), kind);
  }

  dot(x, y, r, kind) {
    this.root.append(svg("circle", { cx: this.x(x), cy: this.y(y), r, class: kind }));
  }

  // A place that has a tooltip, and perhaps a link: an address, or a function to call.
  mark(x, y, lines, link) {
    this.marks.push({ x: this.x(x), y: this.y(y), lines, link });
  }

  followPointerAndKeys() {
    const { root, marks } = this, tip = find("#tip"), cursor = svg("circle", { r: 6, class: "cursor" });
    let current = -1;
    const hide = () => { cursor.remove(); tip.hidden = true; current = -1; };
    const show = (number) => {
      const mark = marks[(current = number)], box = root.getBoundingClientRect();
      if (!mark) return hide();
      root.append(filled(cursor, { cx: mark.x, cy: mark.y }, []));
      tip.replaceChildren(...mark.lines.map((line) => html("div", {}, line)));
      tip.hidden = false;
      const room = document.documentElement.clientWidth - tip.offsetWidth - 6;
      const above = box.top + mark.y - tip.offsetHeight - 12;
      tip.style.left = `${Math.max(6, Math.min(box.left + mark.x - tip.offsetWidth / 2, room))}px`;
      tip.style.top = `${above > 0 ? above : box.top + mark.y + 12}px`;
    };
    const point = (event) => {
      const box = root.getBoundingClientRect();
      const distance = (mark) => Math.hypot(box.left + mark.x - event.clientX, box.top + mark.y - event.clientY);
      const nearest = smallest(marks, distance);
      show(nearest < 60 ? marks.findIndex((mark) => distance(mark) === nearest) : -1);
    };
    const open = () => {
      const link = marks[current]?.link;
      if (typeof link === "function") link();
      else if (link) location.assign(link);
    };
    root.onpointermove = root.onpointerdown = point;
    root.onpointerleave = root.onblur = hide;
    root.onclick = open;
    root.onkeydown = (event) => {
      const moves = { ArrowRight: current + 1, ArrowLeft: current - 1, Home: 0, End: marks.length - 1 };
      if (event.key === "Enter") open();
      if (event.key === "Escape") hide();
      if (!(event.key in moves)) return;
      event.preventDefault();
      show(Math.max(0, Math.min(moves[event.key], marks.length - 1)));
    };
  }
}

function chart(holder, draw) {
  let width = 0;
  const observer = new ResizeObserver(() => requestAnimationFrame(fit));
  function fit() {
    if (!holder.isConnected) return observer.disconnect();
    if (holder.clientWidth !== width) holder.replaceChildren(draw((width = holder.clientWidth)).root);
  }
  fit();
  observer.observe(holder);
}

function latencyPlot(width, { past, future, floor_s }) {
  const [spent, now] = past.at(-1), end = spent + future.at(-1).budget_s;
  const top = 1.12 * Math.max(largest(past, ([, seconds]) => seconds), largest(future, (budget) => budget.high_s));
  const [xUnit, xSize] = tuningUnit(end), [yUnit, ySize] = latencyUnit(top);
  const x = linearAxis(`Tuning time (${xUnit})`, end, xSize), y = linearAxis(`Latency (${yUnit})`, top, ySize);
  const plot = new Plot(width, 290, x, y);
  const ahead = (key) => [[spent, now], ...future.map((budget) => [spent + budget.budget_s, budget[key]])];
  plot.line([...ahead("high_s"), ...ahead("low_s").reverse()], "band");
  plot.line([[0, floor_s], [end, floor_s]], "floor");
  plot.line([[spent, 0], [spent, top]], "guide");
  plot.steps(past, "past");
  plot.line(ahead("expected_s"), "future");
  plot.dot(spent, now, 4, "tuned");
  plot.text(plot.x(spent) + 7, plot.y(now) - 9, `now ${latency(now)}`, "start");
  plot.text(plot.x(end) - 4, plot.y(floor_s) + (floor_s < 0.15 * top ? -6 : 15), `floor ${latency(floor_s)}`, "end");
  for (const [at, seconds] of past) plot.mark(at, seconds, [latency(seconds), `after ${duration(at)} of tuning`]);
  for (const { budget_s, expected_s, low_s, high_s, trials } of future) {
    const lines = [`${latency(expected_s)} expected`, `after ${duration(budget_s)} more, or about ${whole(trials)} trials`];
    plot.mark(spent + budget_s, expected_s, [...lines, `80%: ${latency(low_s)} to ${latency(high_s)}`]);
  }
  return plot;
}

// A request's size is the product of the dimensions that vary, such as its batch times its length.
function sizePlot(width, { open_dims, requests }) {
  const varying = open_dims.filter((dim) => dim.low < dim.high), dims = varying.length ? varying : open_dims;
  const volume = ({ sizes }) => dims.reduce((product, dim) => product * Math.max(sizes[dim.name], 1), 1);
  const seconds = (request) => Math.max(request.seconds, 1e-9), [unit, size] = latencyUnit(largest(requests, seconds));
  const names = dims.map((dim) => dim.name).join(" × "), title = names.length < width / 8 ? names : "Product of the open sizes";
  const x = logAxis(title, smallest(requests, volume) / 1.3, largest(requests, volume) * 1.3);
  const y = logAxis(`Latency (${unit})`, smallest(requests, seconds) / 1.3, largest(requests, seconds) * 1.3, size);
  const plot = new Plot(width, 290, x, y);
  const rate = smallest(requests, (request) => seconds(request) / volume(request));
  const ends = [Math.max(x.low, y.low / rate), Math.min(x.high, y.high / rate)];
  plot.line(ends.map((end) => [end, end * rate]), "guide");
  for (const request of requests) {
    const lines = Object.entries(request.sizes).map(([name, value]) => `${name} ${whole(value)}`);
    plot.dot(volume(request), seconds(request), 3.5, "tuned");
    plot.mark(volume(request), seconds(request), [latency(request.seconds), ...lines]);
  }
  return plot;
}

// `choose` is called with the point that the reader picks.
function tradePlot(width, { metric, float32_s, current_s, tolerance, points }, choose) {
  const errors = [...points.map((point) => point.tolerance), ...(tolerance ? [tolerance] : [])], now = float32_s / current_s;
  const title = metric === "largest_error" ? "Tolerance, as a share of the largest output" : `Tolerance, by ${metric}`;
  const x = { ...logAxis(title, Math.min(...errors) / 3, Math.max(...errors) * 2), spell: (tick) => tick.toExponential(0) };
  const y = linearAxis("Speed over float32", 1.15 * Math.max(now, largest(points, (point) => point.speedup)));
  const plot = new Plot(width, 290, x, y);
  plot.line([[x.low, 1], [x.high, 1]], "guide");
  plot.text(plot.x(x.high) - 4, plot.y(1) + 15, `float32 ${latency(float32_s)}`, "end");
  plot.steps([[x.low, 1], ...points.map((point) => [point.tolerance, point.speedup]), [x.high, points.at(-1).speedup]], "past");
  for (const point of points) {
    const products = Object.entries(point.precisions).map(([name, count]) => `${whole(count)} in ${name}`).join(", ");
    const lines = [`${point.speedup.toFixed(2)}×, ${latency(point.seconds)}`, `tolerance ${point.flag}`, products];
    plot.dot(point.tolerance, point.speedup, 4.5, point.is_verified ? "tuned" : "fixed");
    plot.mark(point.tolerance, point.speedup, lines, () => choose(point));
  }
  if (tolerance) {
    plot.dot(tolerance, now, 6, "untuned");
    plot.text(plot.x(tolerance) + 10, plot.y(now) + 17, `now ${latency(current_s)}`, "start");
  }
  return plot;
}

// Each dot has an `intensity`, a `rate`, `seconds`, a `state`, a tooltip's `lines` and a `link`; the slowest first.
function rooflinePlot(width, dots, peaks) {
  const roofs = [["float32", peaks.flops], ...Object.entries(peaks.integer_ops ?? {})].sort((a, b) => b[1] - a[1]);
  const peak = roofs[0][1], ridge = (rate) => peak / rate;
  const left = Math.min(smallest(dots, (dot) => dot.intensity), peaks.flops / peaks.l2_rate / 4) / 1.6;
  const right = Math.max(largest(dots, (dot) => dot.intensity), ridge(peaks.memory_rate) * 4) * 1.6;
  const bottom = Math.min(smallest(dots, (dot) => dot.rate), left * peaks.memory_rate) / 1.6;
  const top = Math.max(largest(dots, (dot) => dot.rate), peak) * 2;
  const x = logAxis("Operations per byte", left, right), y = logAxis("Speed (GFLOP/s)", bottom, top, 1e9);
  const plot = new Plot(width, 330, x, y);
  plot.line([[left, left * peaks.memory_rate], [ridge(peaks.memory_rate), peak]], "guide");
  plot.line([[left, left * peaks.l2_rate], [ridge(peaks.l2_rate), peak], [right, peak]], "roof");
  for (const [name, rate] of roofs) {
    const start = rate / peaks.l2_rate, label = roofs.length > 1 ? `${name} peak` : "peak";
    if (rate < peak) plot.line([[start, rate], [right, rate]], "guide");
    plot.text(plot.x(start), plot.y(rate) - 7, `${label} ${whole(rate / 1e9)} GFLOP/s`, "start");
  }
  for (const [name, rate] of [["L2 cache", peaks.l2_rate], ["memory", peaks.memory_rate]]) {
    const from = [plot.x(left), plot.y(left * rate)], to = [plot.x(ridge(rate)), plot.y(peak)];
    const angle = (Math.atan2(to[1] - from[1], to[0] - from[0]) * 180) / Math.PI;
    const place = { x: 10, y: -6, transform: `translate(${from}) rotate(${angle})` };
    plot.root.append(svg("text", { ...place, class: "label" }, `${name} ${whole(rate / 1e9)} GB/s`));
  }
  for (const dot of dots) {
    plot.dot(dot.intensity, dot.rate, Math.max(2.5, 11 * Math.sqrt(dot.seconds / dots[0].seconds)), dot.state);
    plot.mark(dot.intensity, dot.rate, dot.lines, dot.link);
  }
  return plot;
}

function trialsPlot(width, { count, points, default_s }) {
  const passed = points.filter(([, seconds]) => seconds !== null), time = ([, seconds]) => seconds;
  const times = [...passed.map(time), ...(default_s ? [default_s] : [])];
  const [low, high] = times.length ? [Math.min(...times) / 1.1, Math.max(...times) * 1.15] : [1e-3, 1e-2];
  const [unit, size] = latencyUnit(low);
  const x = linearAxis("Trial", Math.max(count + 1, 6)), y = logAxis(`Time alone (${unit})`, low, high, size);
  const plot = new Plot(width, 220, x, times.length ? y : { ...y, ticks: [] });
  if (default_s) plot.line([[0, default_s], [x.high, default_s]], "guide");
  for (const [number, seconds] of points) {
    plot.dot(number, seconds ?? high, 2.5, seconds === null ? "failed" : "trial");
    plot.mark(number, seconds ?? high, [seconds === null ? "Failed" : latency(seconds), `trial ${whole(number)}`]);
  }
  let best = Infinity;
  const leaders = passed.map(([number, seconds]) => [number, (best = Math.min(best, seconds))]);
  if (passed.length) plot.steps([...leaders, [count, best]], "past");
  if (default_s) plot.text(plot.x(x.high) - 4, plot.y(default_s) - 5, "default", "end");
  return plot;
}
