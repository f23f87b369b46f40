"use strict";
// From a stored line to what a range of time shows of it. NaN in `y` is a gap.

function unpack(text, Kind) {
  return new Kind(Uint8Array.from(atob(text), (c) => c.charCodeAt(0)).buffer);
}

function points(line, Kind = Float32Array) {
  if (typeof line.x === "string") [line.x, line.y] = [unpack(line.x, Float32Array), unpack(line.y, Kind)];
  return line;
}

// The indices in view, with one beyond each edge; of each slice, only the lowest and highest.
function visible({ x, y }, [from, to], slices) {
  let first = 0, last = x.length - 1;
  if (last < 0) return [];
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

// The visible points as [time, value, step]. A level stretch is stored as its two ends, and gets
// points in between, since only points have tooltips.
function drawnPoints(line, [from, to], slices) {
  const kept = visible(line, [from, to], slices), spacing = (to - from) / 60;
  return kept.flatMap((at, n) => {
    const drawn = [[line.x[at], Number.isNaN(line.y[at]) ? null : line.y[at], line.steps?.[at]]];
    if (line.y[at] === line.y[kept[n + 1]]) {
      const end = Math.min(to, line.x[kept[n + 1]] - spacing / 2);
      for (let time = Math.max(from, line.x[at] + spacing); time < end; time += spacing) drawn.push([time, line.y[at]]);
    }
    return drawn;
  });
}

// A heat map's cells. A thinned line holds only the extremes of each `slice` of time, so a cell must
// be whole slices: half of one may hold either extreme, or none.
function cellsOf([from, to], slice, most) {
  const unit = slice || (to - from) / most, origin = slice ? 0 : from;
  const width = slice ? unit * Math.ceil((to - from) / most / unit) : unit;
  const start = origin + Math.floor((from - origin) / width) * width;
  return { start, width, count: Math.floor((to - start) / width) + 1 };
}

// The worst reading of each cell. One that holds no point is within a level stretch or between two
// samples, and takes the nearer.
function heatRow({ x, y }, { start, width, count }, worst) {
  const pick = worst === "lowest" ? Math.min : Math.max;
  const row = new Array(count).fill(null), cellOf = (time) => Math.floor((time - start) / width);
  for (let at = 0; at < x.length; at++) {
    if (Number.isNaN(y[at])) continue;
    const cell = cellOf(x[at]);
    if (cell >= 0 && cell < count) row[cell] = pick(row[cell] ?? y[at], y[at]);
    if (at + 1 === x.length || Number.isNaN(y[at + 1])) continue;
    const next = Math.min(count, cellOf(x[at + 1])), middle = (x[at] + x[at + 1]) / 2;
    for (let between = Math.max(0, cell + 1); between < next; between++) {
      row[between] = y[start + (between + 0.5) * width < middle ? at : at + 1];
    }
  }
  return row;
}
