// Puts the charts on the page, and keeps them in step with the controls, the window and the printer.

const PRINT_WIDTH = 680; // fits A4 and Letter
const byId = (id) => document.getElementById(id);
const darkMode = matchMedia("(prefers-color-scheme: dark)");
const panels = new Set();
let drawing = 0, printing = false;

function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

function swatch(colour) {
  const square = Object.assign(document.createElement("span"), { className: "swatch" });
  square.style.background = colour;
  return square;
}

function addPanel(title, figure) {
  const box = add(byId("charts"), "div"), heading = add(box, "h3", { textContent: title });
  const panel = { box, figure, hint: add(heading, "span", { className: "hint" }) };
  Object.assign(panel, { key: add(box, "p", { className: "key" }), plot: add(box, "div") });
  panels.add(panel);
  return panel;
}

function addChart(number) {
  const chart = data.charts[number], panel = addPanel(chart.title, () => chartFigure(chart));
  const button = add(panel.box, "button", { className: "remove", textContent: "×", title: "Remove this chart" });
  button.setAttribute("aria-label", `Remove ${chart.title}`);
  button.onclick = () => {
    panels.delete(panel);
    Plotly.purge(panel.plot);
    panel.box.remove();
    offer(number);
    byId("more").focus({ preventScroll: true });
  };
  return panel;
}

function offer(number) {
  const more = byId("more"), next = [...more.options].find((option) => option.index && Number(option.value) > number);
  more.add(new Option(data.charts[number].title, number), next);
  more.hidden = false;
}

function drawPanel(panel) {
  const { traces, layout, hints = [], key = [] } = panel.figure();
  panel.hint.textContent = hints.filter(Boolean).join(", ");
  panel.key.replaceChildren();
  for (const [name, colour] of key) add(panel.key, "span").append(swatch(colour), name);
  panel.plot.hidden = !traces;
  if (!traces) return undefined;
  const drawn = Plotly.react(panel.plot, traces, layout, { displayModeBar: false, doubleClick: false, showTips: false });
  if (!panel.listening) {
    panel.listening = true;
    panel.plot.on("plotly_relayout", (change) => {
      if ("xaxis.range[0]" in change || "xaxis.range[1]" in change) {
        zoom(panel.plot.layout.xaxis.range.map((time) => time * UNIT_SECONDS));
      }
    });
    panel.plot.on("plotly_doubleclick", () => zoom(WHOLE));
  }
  return drawn;
}

async function draw() {
  if (printing) return;
  const mine = ++drawing;
  Object.assign(view, { width: byId("charts").clientWidth, theme: darkMode.matches ? THEMES.dark : THEMES.light });
  document.body.dataset.drawn = "no";
  byId("view").textContent = view.heat ? "Show lines" : "Show heat maps";
  for (const panel of panels) {
    await drawPanel(panel);
    // Let the browser paint, and give way to a newer zoom.
    await new Promise((resume) => setTimeout(resume));
    if (mine !== drawing) return;
  }
  document.body.dataset.drawn = "yes";
}

// The range stays within the run.
function zoom([from, to]) {
  const length = Math.min(Math.max(Math.abs(to - from), WHOLE[1] * 1e-6), WHOLE[1]);
  const start = Math.max(0, Math.min(from, to, WHOLE[1] - length));
  view.range = [start, start + length];
  draw();
}

if (data.lanes.length || data.events.length || data.pauses.length) addPanel("Regions and events", marksFigure);
for (const series of data.series) addPanel(series.title, () => seriesFigure(series));
data.charts.forEach((chart, number) => (chart.main && chart.eventful ? addChart(number) : offer(number)));

async function addChosen() {
  const more = byId("more"), { box } = addChart(Number(more.value));
  more.remove(more.selectedIndex);
  more.value = "";
  more.hidden = more.length === 1;
  byId("add").hidden = true;
  (more.hidden ? box.querySelector(".remove") : more).focus({ preventScroll: true });
  await draw();
  box.scrollIntoView({ block: "nearest" });
}

// In a closed menu every arrow or letter changes the value, so those choose, and Enter adds.
let isKeyed = false;
byId("more").onkeydown = byId("more").onkeypress = (event) => {
  if (event.key === "Enter" && event.target.value) {
    event.preventDefault();
    addChosen();
  }
  isKeyed = true;
  setTimeout(() => (isKeyed = false));
};
byId("more").onchange = ({ target: more }) => {
  byId("add").hidden = !more.value;
  if (more.value && !isKeyed) addChosen();
};
byId("add").onclick = addChosen;
byId("view").onclick = () => {
  view.heat = !view.heat;
  draw();
};
byId("reset").onclick = () => zoom(WHOLE);
// By how much of the range each button moves its start and its end.
const moves = { "zoom-in": [0.25, -0.25], "zoom-out": [-0.5, 0.5], earlier: [-0.5, -0.5], later: [0.5, 0.5] };
for (const [id, shares] of Object.entries(moves)) {
  byId(id).onclick = () => zoom(view.range.map((time, end) => time + shares[end] * span()));
}

data.rows.forEach((number, place) => {
  const row = byId("devices").tBodies[0].rows[place];
  row.cells[0].prepend(swatch(data.devices[number].colour));
  row.tabIndex = 0;
  row.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    row.click();
  });
  row.addEventListener("click", () => {
    view.hidden[row.classList.toggle("hidden") ? "add" : "delete"](number);
    draw();
  });
});

// plotly would take a swipe for a zoom. Kept from it, a swipe scrolls, and a tap still hovers.
for (const kind of ["touchstart", "touchmove", "touchend"]) {
  byId("charts").addEventListener(kind, (event) => event.stopPropagation(), { capture: true, passive: true });
}
new ResizeObserver(() => byId("charts").clientWidth !== view.width && draw()).observe(byId("charts"));
darkMode.addEventListener("change", draw);
// The browser prints as soon as this returns, so there is no waiting in it.
addEventListener("beforeprint", () => {
  printing = true;
  drawing++;
  Object.assign(view, { width: PRINT_WIDTH, theme: THEMES.light });
  panels.forEach(drawPanel);
});
addEventListener("afterprint", () => {
  printing = false;
  draw();
});
draw();
