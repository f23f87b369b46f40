"use strict";
// Draws the timelines. They share one time range, and each draws only what that range can show.

const data = JSON.parse(document.getElementById("data").textContent);
const COLOURS = ["#2563eb", "#e8710a", "#0f9d6b", "#d2336c", "#7c4dcc", "#0aa2c0", "#b08900", "#8c564b"];
const LANE_COLOURS = ["#7c4dcc", "#0aa2c0", "#4a6fa5", "#d2336c", "#0f9d6b", "#e8710a"];
const CPU_COLOUR = "#7a8699";
const HEAT = [[0, "#fff3d6"], [0.35, "#9fd4c7"], [0.7, "#3b8bc2"], [1, "#1e3a78"]];
const EVENT_COLOUR = "#46536a";
const MOST_LINES = 12; // with more devices, heat maps come first
const MOST_MARKS = 40; // with more in view, events and regions are left to their own chart
const [UNIT, UNIT_SECONDS] = data.end > 10800 ? ["h", 3600] : data.end > 600 ? ["min", 60] : ["s", 1];
const WHOLE = [0, Math.max(data.end, 1e-3)];

const view = { range: WHOLE, heat: data.devices.length > MOST_LINES, hidden: new Set() };
const panels = [];

// plotly reads a subset of HTML in every string.
const literal = (text) => text.replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
const clipped = (text, most) => (text.length > most ? text.slice(0, most - 1) + "…" : text);
const onAxis = (seconds) => seconds / UNIT_SECONDS;
const inView = ([start, end]) => end >= view.range[0] && start <= view.range[1];
const unpack = (text) => new Float32Array(Uint8Array.from(atob(text), (c) => c.charCodeAt(0)).buffer);

let gpus = 0;
for (const device of data.devices) device.colour = device.cpu ? CPU_COLOUR : COLOURS[gpus++ % COLOURS.length];
if (!gpus) data.devices.forEach((device, n) => (device.colour = COLOURS[n % COLOURS.length]));

function points(line) {
  if (typeof line.x === "string") [line.x, line.y] = [unpack(line.x), unpack(line.y)];
  return line;
}

// The indices in view, with one beyond each edge; of each slice, only the lowest and highest.
function visible({ x, y }, slices) {
  const [from, to] = view.range;
  let first = 0, last = x.length - 1;
  while (first < last && x[first + 1] < from) first++;
  while (last > first && x[last - 1] > to) last--;
  const kept = [first], width = (to - from) / slices, all = last - first <= 2 * slices;
  for (let at = first + 1; at < last; ) {
    let low = at, high = at, next = at + 1;
    if (!all && !Number.isNaN(y[at])) {
      for (; next < last && x[next] < x[at] + width && !Number.isNaN(y[next]); next++) {
        if (y[next] < y[low]) low = next;
        if (y[next] > y[high]) high = next;
      }
    }
    kept.push(...new Set([Math.min(low, high), Math.max(low, high)]));
    at = next;
  }
  return last > first ? [...kept, last] : kept;
}

function lineTrace(line, name, colour, unit, slices) {
  const kept = visible(points(line), slices);
  const y = kept.map((at) => (Number.isNaN(line.y[at]) ? null : line.y[at]));
  // A reading between two gaps has no line to show it.
  const sizes = y.map((value, n) => (value !== null && (y[n - 1] ?? y[n + 1] ?? null) === null ? 5 : 0));
  return {
    type: "scatter",
    mode: sizes.some(Boolean) ? "lines+markers" : "lines",
    x: kept.map((at) => onAxis(line.x[at])),
    y,
    meta: [literal(name), literal(unit)],
    customdata: line.steps && kept.map((at) => line.steps[at]),
    line: { color: colour, width: 1.4 },
    marker: { size: sizes, opacity: 1, line: { width: 0 } },
    hovertemplate: `%{meta[0]}: %{y:.4~r} %{meta[1]}${line.steps ? " at step %{customdata}" : ""}<extra></extra>`,
  };
}

// One row of a heat map: the worst reading of each cell, and along the line where a cell has none.
function heatRow({ x, y }, cells, worst) {
  const [from, to] = view.range, width = (to - from) / cells;
  const pick = worst === "lowest" ? Math.min : Math.max;
  const row = new Array(cells).fill(null);
  for (let at = 0; at < x.length; at++) {
    if (Number.isNaN(y[at])) continue;
    const cell = x[at] === to ? cells - 1 : Math.floor((x[at] - from) / width);
    if (cell >= 0 && cell < cells) row[cell] = pick(row[cell] ?? y[at], y[at]);
    if (at + 1 === x.length || Number.isNaN(y[at + 1])) continue;
    const next = Math.min(cells, Math.floor((x[at + 1] - from) / width));
    for (let between = Math.max(0, cell + 1); between < next; between++) {
      row[between] = y[at] + ((y[at + 1] - y[at]) * (from + (between + 0.5) * width - x[at])) / (x[at + 1] - x[at]);
    }
  }
  return row;
}

function bands(bars, colour) {
  return bars.map(([start, end]) => ({
    type: "rect", yref: "paper", x0: onAxis(start), x1: onAxis(end), y0: 0, y1: 1,
    fillcolor: colour, line: { width: 0 }, layer: "below",
  }));
}

const laneColour = (number) => LANE_COLOURS[number % LANE_COLOURS.length];

function shapes() {
  const few = (items) => (items.length > MOST_MARKS ? [] : items);
  const [from, to] = view.range;
  const regions = data.lanes.flatMap((lane, number) => {
    const bars = lane.bars.filter(inView);
    const seconds = bars.reduce((sum, [start, end]) => sum + Math.min(end, to) - Math.max(start, from), 0);
    // Shading a region that fills the view would mark nothing.
    return seconds < (to - from) / 2 ? bands(few(bars), laneColour(number) + "1a") : [];
  });
  const events = few(data.events.filter(([time]) => inView([time, time]))).map(([time]) => ({
    type: "line", yref: "paper", x0: onAxis(time), x1: onAxis(time), y0: 0, y1: 1,
    line: { color: EVENT_COLOUR, width: 1, dash: "dot" },
  }));
  return [...few(regions), ...bands(few(data.pauses.filter(inView)), "#d9dee7"), ...events];
}

function layout(height, yaxis) {
  const names = [...data.lanes.map((lane) => lane.name), ...(view.heat ? data.devices.map((d) => d.label) : [])];
  const longest = Math.min(24, Math.max(7, ...names.map((name) => name.length)));
  const axis = { gridcolor: "#edf0f5", zeroline: false, ticks: "", automargin: false };
  return {
    height,
    margin: { l: 20 + 6.6 * longest, r: view.heat ? 80 : 24, t: 6, b: 24 },
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: "#637086" },
    xaxis: { ...axis, range: view.range.map(onAxis), ticksuffix: " " + UNIT, exponentformat: "none" },
    yaxis: { ...axis, fixedrange: true, ticklabelstandoff: 5, separatethousands: true, exponentformat: "none", ...yaxis },
    showlegend: false,
    hovermode: "closest",
    shapes: shapes(),
  };
}

function rowsAxis(names, every = 1) {
  const shown = names.map((_, row) => row).filter((row) => row % every === 0);
  return {
    range: [names.length - 0.5, -0.5], showgrid: false,
    tickvals: shown, ticktext: shown.map((row) => literal(clipped(names[row], 24))),
  };
}

function marksFigure() {
  const rows = [...data.lanes];
  if (data.pauses.length) rows.push({ name: "paused", bars: data.pauses, colour: "#aab3c2" });
  const thinnest = (view.range[1] - view.range[0]) / 1200;
  const traces = rows.map((lane, row) => {
    const bars = [];
    for (const [start, end] of lane.bars.filter(inView)) {
      if (bars.length && start - bars.at(-1)[1] < thinnest) bars.at(-1)[1] = end;
      else bars.push([start, end]);
    }
    return {
      type: "bar", orientation: "h", width: 0.7, meta: [literal(lane.name)],
      base: bars.map(([start]) => onAxis(start)),
      x: bars.map(([start, end]) => onAxis(Math.max(end - start, thinnest))),
      y: bars.map(() => row),
      customdata: bars.map(([start, end]) => end - start),
      marker: { color: lane.colour ?? laneColour(row), opacity: 0.75, line: { width: 0 } },
      hovertemplate: "%{meta[0]}: %{customdata:.3~r} s<extra></extra>",
    };
  });
  const names = rows.map((lane) => lane.name);
  if (data.events.length) {
    const events = data.events.filter(([time]) => inView([time, time]));
    const span = view.range[1] - view.range[0];
    // A name is written only where it has room.
    const labels = events.map(([time, name], n) => {
      const room = Math.floor((((events[n + 1]?.[0] ?? view.range[1]) - time) / span) * 150) - 2;
      return room >= Math.min(6, name.length) ? literal(clipped(name, room)) : "";
    });
    traces.push({
      type: "scatter", mode: "markers+text", textposition: "middle right", cliponaxis: false,
      x: events.map(([time]) => onAxis(time)), y: events.map(() => rows.length),
      text: labels, hovertext: events.map(([, name]) => literal(name)), hoverinfo: "text",
      marker: { symbol: "diamond", size: 8, color: EVENT_COLOUR },
    });
    names.push("events");
  }
  return [traces, { ...layout(32 + 20 * names.length, rowsAxis(names)), barmode: "overlay", shapes: [] }];
}

function seriesFigure(series) {
  const traces = series.lines.map((line) => {
    const name = series.lines.length > 1 ? `rank ${line.rank}` : series.title;
    return lineTrace(line, name, line.rank ? COLOURS[line.rank % COLOURS.length] : "#1b2433", "", 700);
  });
  return [traces, layout(170, {})];
}

function chartFigure(chart) {
  const lines = chart.lines.filter((line) => !view.hidden.has(line.device));
  const yesOrNo = chart.name === "throttled";
  if (!view.heat || !lines.length) {
    const slices = lines.length > MOST_LINES ? 250 : 700;
    const traces = lines.map((line) => {
      const { label, colour } = data.devices[line.device];
      return lineTrace(line, label, colour, chart.unit, slices);
    });
    if (yesOrNo) return [traces, layout(80, { range: [-0.15, 1.15], tickvals: [0, 1], ticktext: ["no", "yes"] })];
    if (chart.unit === "%") return [traces, layout(150, { autorangeoptions: { include: [-4, 104] } })];
    return [traces, layout(150, { rangemode: chart.fromZero ? "tozero" : "normal" })];
  }
  // A cell finer than the thinning's slices would show a slice's other extreme as its worst.
  const span = view.range[1] - view.range[0];
  const cells = Math.max(1, Math.min(400, Math.floor(span / (2 * chart.slice)))), width = span / cells;
  const labels = lines.map((line) => data.devices[line.device].label);
  const rowHeight = Math.max(2, Math.min(18, 330 / lines.length));
  const z = lines.map((line) => heatRow(points(line), cells, chart.worst));
  const highest = Math.max(...z.map((row) => Math.max(...row)));
  const trace = {
    type: "heatmap", x0: onAxis(view.range[0] + width / 2), dx: onAxis(width), hoverongaps: false,
    z,
    text: labels.map((label) => new Array(cells).fill(literal(label))),
    meta: [literal(chart.unit)],
    hovertemplate: "%{text}: %{z:.4~r} %{meta[0]}<extra></extra>",
    colorscale: yesOrNo ? [[0, "#edf0f5"], [1, "#d2452f"]] : HEAT,
    showscale: !yesOrNo,
    colorbar: { thickness: 10, outlinewidth: 0, ypad: 0, exponentformat: "none" },
    ...((yesOrNo || chart.fromZero) && { zmin: 0, zmax: yesOrNo ? 1 : highest || 1 }),
  };
  return [[trace], layout(30 + Math.max(50, rowHeight * lines.length), rowsAxis(labels, Math.ceil(14 / rowHeight)))];
}

function addPanel(title, remark, figure) {
  const box = document.getElementById("charts").appendChild(document.createElement("div"));
  const heading = box.appendChild(document.createElement("h3"));
  heading.textContent = title;
  const hint = heading.appendChild(document.createElement("span"));
  hint.className = "hint";
  panels.push({ plot: box.appendChild(document.createElement("div")), hint, remark, figure });
  return box;
}

function addChart(chart) {
  const cell = () => (view.heat && chart.name !== "throttled" ? `${chart.worst} in each cell` : "");
  return addPanel(chart.title, () => [chart.unit, cell()].filter(Boolean).join(", "), () => chartFigure(chart));
}

let drawing = 0;
async function draw() {
  const mine = ++drawing;
  document.body.dataset.drawn = "no";
  document.getElementById("view").textContent = view.heat ? "Show lines" : "Show heat maps";
  for (const panel of panels) {
    panel.hint.textContent = panel.remark();
    await Plotly.react(panel.plot, ...panel.figure(), { displayModeBar: false, responsive: true, doubleClick: false, showTips: false });
    if (!panel.listening) {
      panel.listening = true;
      panel.plot.on("plotly_relayout", (change) => {
        if ("xaxis.range[0]" in change || "xaxis.range[1]" in change) {
          zoom(panel.plot.layout.xaxis.range.map((time) => time * UNIT_SECONDS));
        }
      });
      panel.plot.on("plotly_doubleclick", () => zoom(WHOLE));
    }
    // Let the browser paint, and give way to a newer zoom.
    await new Promise((resume) => setTimeout(resume));
    if (mine !== drawing) return;
  }
  document.body.dataset.drawn = "yes";
}

function zoom(range) {
  view.range = range;
  draw();
}

if (data.lanes.length || data.events.length || data.pauses.length) addPanel("Regions and events", () => "", marksFigure);
for (const series of data.series) addPanel(series.title, () => "", () => seriesFigure(series));
const more = document.getElementById("more");
data.charts.forEach((chart, number) => {
  if (chart.main && chart.eventful) addChart(chart);
  else more.add(new Option(chart.title, number));
});
more.hidden = more.length === 1;
more.onchange = async () => {
  const box = addChart(data.charts[more.value]);
  more.remove(more.selectedIndex);
  more.value = "";
  await draw();
  box.scrollIntoView({ block: "nearest" });
};
document.getElementById("reset").onclick = () => zoom(WHOLE);
document.getElementById("view").onclick = () => {
  view.heat = !view.heat;
  draw();
};
const deviceRows = document.querySelectorAll("#devices tbody tr");
data.devices.forEach((device, number) => {
  const row = deviceRows[number], swatch = document.createElement("span");
  swatch.className = "swatch";
  swatch.style.background = device.colour;
  row.cells[0].prepend(swatch);
  row.tabIndex = 0;
  row.onkeydown = (event) => event.key === "Enter" && row.click();
  row.onclick = () => {
    view.hidden[row.classList.toggle("hidden") ? "add" : "delete"](number);
    draw();
  };
});
draw();
