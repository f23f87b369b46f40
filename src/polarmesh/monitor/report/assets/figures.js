// The charts, as plotly's traces and layouts. Each draws only what `view` can show.

const data = JSON.parse(document.getElementById("data").textContent);
const COLOURS = ["#3574f0", "#e8710a", "#0f9d6b", "#d2336c", "#8b5cd6", "#0aa2c0", "#b08900", "#a0665a"];
const LANE_COLOURS = ["#7c4dcc", "#0aa2c0", "#4a6fa5", "#d2336c", "#0f9d6b", "#e8710a"];
const CAUSE_COLOURS = ["#93a9c9", "#e9a23b", "#b5489a", "#7c4dcc", "#d2452f"]; // as data.causes
const CPU_COLOUR = "#7a8699";
const ALARM_COLOUR = "#e0452d";
const THEMES = {
  light: {
    paper: "#ffffff", ink: "#1b2433", faint: "#637086", grid: "#edf0f5", pause: "#d9dee7",
    heat: [[0, "#fff3d6"], [0.35, "#9fd4c7"], [0.7, "#3b8bc2"], [1, "#1e3a78"]],
  },
  dark: {
    paper: "#1a202b", ink: "#e3e8f0", faint: "#9aa7bb", grid: "#2a3342", pause: "#3a4557",
    heat: [[0, "#232f4a"], [0.35, "#2f6fa8"], [0.7, "#5fc2b0"], [1, "#fff0b8"]],
  },
};
const FONT = getComputedStyle(document.body).fontFamily;
const MOST_LINES = 12; // with more devices, heat maps come first
const MOST_MARKS = 40; // with more in view, events and regions are left to their own chart
const [UNIT, UNIT_SECONDS] = data.end > 10800 ? ["h", 3600] : data.end > 600 ? ["min", 60] : ["s", 1];
const WHOLE = [0, Math.max(data.end, 1e-3)];

const view = {
  range: WHOLE, heat: data.devices.length > MOST_LINES, hidden: new Set(), width: 0, theme: THEMES.light,
};

// plotly reads a subset of HTML in every string.
const literal = (text) => text.replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
const onAxis = (seconds) => seconds / UNIT_SECONDS;
const span = () => view.range[1] - view.range[0];
const inView = ([start, end]) => end >= view.range[0] && start <= view.range[1];
const isNarrow = () => view.width < 560;
const longestLabel = () => (isNarrow() ? 11 : 24);
const atTime = () => `at %{x:,.${Math.max(0, Math.ceil(3 - Math.log10(onAxis(span()))))}f} ${UNIT}`;
const roughly = (seconds) => `${Number(seconds.toPrecision(2))} s`;
const lasting = (seconds) => (seconds < 0.9995 ? `${Number((seconds * 1000).toPrecision(3))} ms` : `${Number(seconds.toPrecision(3))} s`);
const laneColour = (number) => LANE_COLOURS[number % LANE_COLOURS.length];
// Past the list, the golden angle keeps every hue apart from those before.
const colour = (n) => COLOURS[n] ?? `hsl(${Math.round(n * 137.508) % 360}, 60%, ${38 + 9 * (n % 3)}%)`;

function clipped(text, most) {
  const tail = Math.floor(most / 3);
  return text.length > most ? `${text.slice(0, most - tail - 1)}…${text.slice(text.length - tail)}` : text;
}

const tooltipFont = () => ({ family: FONT, size: isNarrow() ? 11 : 13 });
const ruler = document.createElement("canvas").getContext("2d");
const VALUE_WIDTH = 110; // what a tooltip's value takes, after a name

// Text for a tooltip, in lines that fit the chart with `spare` pixels left. plotly breaks none itself.
function wrapped(text, spare = VALUE_WIDTH) {
  const { family, size } = tooltipFont(), lines = [""];
  ruler.font = `${size}px ${family}`;
  const fits = (line) => ruler.measureText(line).width <= view.width - 24 - spare;
  if (fits(text)) return literal(text);
  for (const word of text.split(/(?<=[ ./_-])/)) {
    for (const piece of fits(word) ? [word] : word) lines.push(fits(lines.at(-1) + piece) ? lines.pop() + piece : piece);
  }
  return lines.map(literal).join("<br>");
}

const lone = data.devices.filter((device) => device.cpu).length === 1 && data.devices.length > 1;
let coloured = 0;
for (const device of data.devices) device.colour = lone && device.cpu ? CPU_COLOUR : colour(coloured++);

// The devices' labels, with as much of the hosts' names as fits and still tells them apart.
function rowLabels() {
  const hosts = [...new Set(data.devices.map((device) => device.host))], most = longestLabel();
  const words = hosts.map((host) => host.split(/(?=[-._])|(?<=[-._])/));
  const shared = (lists) => Math.max(0, lists[0].findIndex((word, n) => lists.some((list) => list[n] !== word)));
  const [before, after] = hosts.length > 1 ? [shared(words), shared(words.map((list) => [...list].reverse()))] : [0, 0];
  const room = most - 2 - Math.max(...data.devices.map((device) => device.name.length));
  const choices = [
    hosts,
    hosts.map((host) => host.split(".")[0]),
    words.map((list) => (before ? "…" : "") + list.slice(before, list.length - after).join("")),
    words.map((list) => "…" + list.slice(0, list.length - after).join("").slice(-Math.max(1, room))),
  ];
  const labels = (names) => data.devices.map(({ host, name }) => `${names[hosts.indexOf(host)]} ${name}`.trim());
  const fits = (names) => new Set(names).size === hosts.length && labels(names).every((label) => label.length <= most);
  return labels(choices.find(fits) ?? hosts.map((host, n) => (host ? `#${n + 1}` : ""))).map((label) => clipped(label, most));
}

function lineTrace(line, name, colour, unit, slices) {
  const drawn = drawnPoints(line, view.range, slices), y = drawn.map(([, value]) => value);
  // A reading between two gaps has no line to show it.
  const sizes = y.map((value, n) => (value !== null && (y[n - 1] ?? y[n + 1] ?? null) === null ? 5 : 0));
  return {
    type: "scatter",
    mode: sizes.some(Boolean) ? "lines+markers" : "lines",
    x: drawn.map(([time]) => onAxis(time)),
    y,
    meta: [wrapped(name), literal(unit)],
    customdata: drawn.map(([, , step]) => (step === undefined ? "" : `, step ${step}`)),
    line: { color: colour, width: 1.4 },
    marker: { size: sizes, opacity: 1, line: { width: 0 } },
    hovertemplate: `%{meta[0]}: %{y:,.5~r} %{meta[1]}<br>${atTime()}%{customdata}<extra></extra>`,
  };
}

function bands(bars, colour) {
  return bars.map(([start, end]) => ({
    type: "rect", yref: "paper", x0: onAxis(start), x1: onAxis(end), y0: 0, y1: 1,
    fillcolor: colour, line: { width: 0 }, layer: "below",
  }));
}

function rule(time, colour, dash) {
  return { type: "line", yref: "paper", x0: onAxis(time), x1: onAxis(time), y0: 0, y1: 1, line: { color: colour, width: 1, dash } };
}

function shapes() {
  const few = (items) => (items.length > MOST_MARKS ? [] : items);
  const [from, to] = view.range;
  const regions = data.lanes.flatMap((lane, number) => {
    const bars = lane.bars.filter(inView);
    const seconds = bars.reduce((sum, [start, end]) => sum + Math.min(end, to) - Math.max(start, from), 0);
    // Shading a region that fills the view would mark nothing.
    return seconds < (to - from) / 2 ? bands(few(bars), laneColour(number) + "1a") : [];
  });
  const events = few(data.events.filter(([time]) => inView([time, time])));
  const pauses = bands(few(data.pauses.filter(inView)), view.theme.pause);
  return [...few(regions), ...pauses, ...events.map(([time]) => rule(time, view.theme.faint, "dot"))];
}

// Every chart has the same margins, so that a moment is at the same place in all.
function layout(height, yaxis) {
  const names = [...data.lanes.map((lane) => lane.name), ...rowLabels()];
  const longest = Math.min(longestLabel(), Math.max(8, ...names.map((name) => name.length)));
  const { paper, ink, faint, grid } = view.theme, axis = { gridcolor: grid, zeroline: false, ticks: "" };
  return {
    height,
    width: view.width,
    margin: { l: (isNarrow() ? 12 : 20) + 6.6 * longest, r: isNarrow() ? 8 : view.heat ? 80 : 24, t: 6, b: 24 },
    paper_bgcolor: paper,
    plot_bgcolor: paper,
    font: { family: FONT, size: 11, color: faint },
    xaxis: { ...axis, range: view.range.map(onAxis), ticksuffix: " " + UNIT, exponentformat: "none", tickangle: 0, nticks: isNarrow() ? 5 : 0 },
    yaxis: { ...axis, fixedrange: true, automargin: "left", ticklabelstandoff: 5, separatethousands: true, exponentformat: "B", ...yaxis },
    showlegend: false,
    hovermode: "closest",
    hoverlabel: { bgcolor: paper, bordercolor: faint, font: { ...tooltipFont(), color: ink }, align: "left" },
    shapes: shapes(),
  };
}

function rowsAxis(names, every = 1) {
  const shown = names.map((_, row) => row).filter((row) => row % every === 0);
  return {
    range: [names.length - 0.5, -0.5], showgrid: false,
    tickvals: shown, ticktext: shown.map((row) => literal(clipped(names[row], longestLabel()))),
  };
}

function detail(slice) {
  const passed = span() < WHOLE[1] && span() < 100 * slice;
  return passed ? `zoomed past the stored detail: only the highest and lowest of each ${roughly(slice)} are kept` : "";
}

// A figure is plotly's `traces` and `layout`, `hints` for its heading, and a `key` of names and colours.

function marksFigure() {
  const rows = [...data.lanes];
  if (data.pauses.length) rows.push({ name: "paused", parts: "pauses", bars: data.pauses, colour: "#aab3c2" });
  const thinnest = span() / view.width;
  const traces = rows.map((lane, row) => {
    const bars = [];
    for (const [start, end, count, mean] of lane.bars.filter(inView)) {
      const joins = bars.length && start - bars.at(-1)[1] < thinnest;
      const [first, , before, seconds] = joins ? bars.pop() : [start, end, 0, 0];
      bars.push([first, end, before + count, seconds + count * mean]);
    }
    const words = ([start, end, count, seconds]) => count === 1 ? lasting(end - start)
      : `${count.toLocaleString("en")} ${lane.parts ?? "passes"}<br>${lasting(seconds / count)} on average, within ${lasting(end - start)}`;
    return {
      type: "bar", orientation: "h", width: 0.7, meta: [wrapped(lane.name)],
      base: bars.map(([start]) => onAxis(start)),
      x: bars.map(([start, end]) => onAxis(Math.max(end - start, thinnest))),
      y: bars.map(() => row),
      customdata: bars.map(words),
      marker: { color: lane.colour ?? laneColour(row), opacity: 0.75, line: { width: 0 } },
      hovertemplate: `%{meta[0]}: %{customdata}<br>${atTime().replace("at %{x", "from %{base")}<extra></extra>`,
    };
  });
  const names = rows.map((lane) => lane.name);
  if (data.events.length) {
    const events = data.events.filter(([time]) => inView([time, time]));
    // A name is written only where it has room.
    const labels = events.map(([time, name], n) => {
      const room = Math.floor((((events[n + 1]?.[0] ?? view.range[1]) - time) / span()) * (view.width / 8)) - 2;
      return room >= Math.min(6, name.length) ? literal(clipped(name, room)) : "";
    });
    traces.push({
      type: "scatter", mode: "markers+text", textposition: "middle right", cliponaxis: false,
      x: events.map(([time]) => onAxis(time)), y: events.map(() => rows.length),
      text: labels, customdata: events.map(([, name]) => wrapped(name, 0)),
      hovertemplate: `%{customdata}<br>${atTime()}<extra></extra>`,
      marker: { symbol: "diamond", size: 8, color: view.theme.faint },
    });
    names.push("events");
  }
  return { traces, layout: { ...layout(32 + 20 * names.length, rowsAxis(names)), barmode: "overlay", shapes: [] } };
}

function seriesFigure({ title, lines }) {
  const named = lines.map((line, n) => (lines.length > 1 ? [`rank ${line.rank}`, colour(n)] : [title, view.theme.ink]));
  const traces = lines.map((line, n) => lineTrace(points(line, Float64Array), ...named[n], "", 700));
  const breaks = lines.flatMap((line) => line.breaks).sort((a, b) => a[0] - b[0]);
  const shown = breaks.filter(([time]) => inView([time, time])).slice(0, MOST_MARKS);
  const words = ([time, step, what]) => `${what} at ${step === null ? roughly(time) : `step ${step}`}`;
  const figure = { ...layout(170, {}), hoverdistance: -1 };
  figure.shapes.push(...shown.map(([time]) => rule(time, ALARM_COLOUR, "solid")));
  figure.annotations = shown.slice(0, 1).map((first) => ({
    x: onAxis(first[0]), y: 1, yref: "paper", text: words(first), showarrow: false, font: { color: ALARM_COLOUR },
    xanchor: first[0] > view.range[0] + span() / 2 ? "right" : "left", yanchor: "top", borderpad: 3,
  }));
  const hints = [breaks.length ? `turns ${words(breaks[0])}` : "", detail(Math.max(...lines.map((line) => line.slice)))];
  return { traces, layout: figure, hints, key: lines.length > 1 ? named : [] };
}

function chartFigure(chart) {
  const lines = chart.lines.filter((line) => !view.hidden.has(line.device)).map((line) => points(line));
  if (!lines.length) return { hints: ["every device with this metric is hidden: click its row to show it"] };
  const figure = (view.heat || chart.name === "throttled" ? heatFigure : linesFigure)(chart, lines);
  return { ...figure, hints: [chart.unit, ...(figure.hints ?? []), detail(chart.slice)] };
}

function linesFigure(chart, lines) {
  const slices = lines.length > MOST_LINES ? 250 : 700, labels = rowLabels();
  const traces = lines.map((line) => {
    const { label, colour } = data.devices[line.device];
    return lineTrace(line, label, colour, chart.unit, slices);
  });
  const yaxis = chart.unit === "%" ? { autorangeoptions: { include: [-4, 104] } } : { rangemode: chart.fromZero ? "tozero" : "normal" };
  const key = lines.map(({ device }) => [labels[device], data.devices[device].colour]);
  return { traces, layout: { ...layout(150, yaxis), hoverdistance: -1 }, key };
}

function heatFigure(chart, lines) {
  const cells = cellsOf(view.range, chart.slice, Math.min(400, view.width / 2)), labels = rowLabels();
  const z = lines.map((line) => heatRow(line, cells, chart.worst)), values = z.flat().filter((value) => value !== null);
  const [lowest, highest] = [Math.min, Math.max].map((pick) => values.reduce((a, b) => pick(a, b), values[0] ?? 0));
  const rowHeight = Math.max(2, Math.min(18, 450 / lines.length));
  const names = lines.map((line) => data.devices[line.device].label);
  const trace = { type: "heatmap", x0: onAxis(cells.start + cells.width / 2), dx: onAxis(cells.width), hoverongaps: false, z };
  const rows = rowsAxis(lines.map((line) => labels[line.device]), Math.ceil(13 / rowHeight));
  const figure = { traces: [trace], layout: layout(30 + Math.max(20, rowHeight * lines.length), rows) };
  if (chart.name === "throttled") {
    const causes = ["not throttled", ...data.causes], colours = [view.theme.grid, ...CAUSE_COLOURS];
    const words = names.map((name) => causes.map((cause) => wrapped(`${name}: ${cause}`, 0)));
    Object.assign(trace, {
      text: z.map((row, n) => row.map((cause) => words[n][cause] ?? "")),
      hovertemplate: `%{text}<br>${atTime()}<extra></extra>`,
      colorscale: colours.map((each, n) => [n / data.causes.length, each]),
      showscale: false, zmin: 0, zmax: data.causes.length,
    });
    return { ...figure, key: causes.map((cause, n) => [cause, colours[n]]).filter((_, n) => n && values.includes(n)) };
  }
  const room = highest > lowest ? 0 : Math.abs(highest) / 10 || 1;
  const [zmin, zmax] = [chart.fromZero ? Math.min(0, lowest) : lowest - room, highest + room];
  Object.assign(trace, {
    text: names.map((name) => new Array(cells.count).fill(wrapped(name))),
    meta: [literal(chart.unit)],
    hovertemplate: `%{text}: %{z:,.4~r} %{meta[0]}<br>${atTime()}<extra></extra>`,
    colorscale: view.theme.heat,
    showscale: !isNarrow(),
    colorbar: { thickness: 10, outlinewidth: 0, ypad: 0, exponentformat: "B" },
    zmin, zmax,
  });
  const ends = [zmin, zmax].map((value, n) => [String(Number(value.toPrecision(3))), view.theme.heat.at(-n)[1]]);
  return { ...figure, hints: [`${chart.worst} of each ${roughly(cells.width)}`], key: isNarrow() ? ends : [] };
}
