// Heat maps, painted under a chart's axes. grid.hpp writes their cells.
"use strict";

const [NO_DATA, ZERO, NOT_FINITE] = [0, 128, 255];

function cellsOf(grid) {
  if (!grid.bytes) {
    const text = atob(grid.cells);
    grid.bytes = new Uint8Array(text.length);
    for (let i = 0; i < text.length; ++i) grid.bytes[i] = text.charCodeAt(i);
  }
  return grid.bytes;
}

// A pixel's value for each code. `strength` is from -1 for blue to 1 for the scale's own colour.
function paletteOf(scale) {
  const rgb = (name) => [1, 3, 5].map((at) => parseInt(colour(name).slice(at, at + 2), 16));
  const [calm, high, low, pink] = ["calm", scale.colour ?? "odd", "low", "pink"].map(rgb);
  const bytes = new Uint8Array(4 * 256);
  for (let code = 1; code < 256; ++code) {
    const strength = code === NOT_FINITE ? 1 : Math.max(-1, Math.min(1, scale.strength(code - ZERO)));
    const full = code === NOT_FINITE ? pink : strength < 0 ? low : high;
    bytes.set([...calm.map((part, i) => part + Math.abs(strength) * (full[i] - part)), 255], 4 * code);
  }
  return new Uint32Array(bytes.buffer);
}

// The first and the last bin between two places on an axis.
function binsBetween(axis, from, to) {
  const bin = (value) => Math.floor((Math.max(0, Math.min(axis.size - 1, value + 0.5 - axis.first))) / axis.width);
  return [bin(from), bin(to)];
}

// The most extreme cell of a block, so that one rank in thousands still shows.
function mostExtreme(grid, [left, right], [bottom, top]) {
  const cells = cellsOf(grid);
  let best = { code: NO_DATA, column: left, row: bottom };
  for (let row = bottom, size = -1; row <= top; ++row) {
    for (let column = left; column <= right; ++column) {
      const code = cells[row * grid.x.bins + column];
      if (code === NO_DATA || Math.abs(code - ZERO) <= size) continue;
      size = Math.abs(code - ZERO);
      best = { code, column, row };
    }
  }
  return best;
}

function paint(context, area, graph, grid, scale) {
  const [width, height] = [Math.round(area.w), Math.round(area.h)];
  if (width < 1 || height < 1) return;
  const image = new ImageData(width, height);
  const pixels = new Uint32Array(image.data.buffer);
  const palette = paletteOf(scale);
  const hatch = paletteOf({ colour: "dim", strength: () => 0.5 })[1];
  const columns = Array.from({ length: width }, (_, x) =>
    binsBetween(grid.x, graph.toDataXCoord(area.x + x), graph.toDataXCoord(area.x + x + 0.99)));
  for (let y = 0; y < height; ++y) {
    const rows = binsBetween(grid.y, graph.toDataYCoord(area.y + y + 0.99), graph.toDataYCoord(area.y + y));
    for (let x = 0, code; x < width; ++x) {
      if (x === 0 || columns[x][1] !== columns[x - 1][0]) code = mostExtreme(grid, columns[x], rows).code;
      pixels[y * width + x] = code !== NO_DATA ? palette[code] : (x + y) % 8 === 0 ? hatch : 0;
    }
  }
  const canvas = el("canvas", { width, height });
  canvas.getContext("2d").putImageData(image, 0, 0);
  context.drawImage(canvas, area.x, area.y);
}

// A frame around each finding's rank and steps, with its label. Labels that would collide are left out.
function drawMarks(context, area, graph, marks) {
  const taken = [];
  context.save();
  context.beginPath();
  context.rect(area.x, area.y, area.w, area.h);
  context.clip();
  context.font = "600 13px system-ui, sans-serif";
  context.textBaseline = "middle";
  for (const mark of marks) {
    const [left, right] = [mark.first - 0.5, mark.last + 0.5].map((step) => graph.toDomXCoord(step));
    const [top, bottom] = [mark.top + 0.5, mark.bottom - 0.5].map((rank) => graph.toDomYCoord(rank));
    if (right < area.x || left > area.x + area.w || bottom < area.y || top > area.y + area.h) continue;
    const [width, height] = [Math.max(10, right - left - 2), Math.max(10, bottom - top - 2)];
    const [x, y] = [(left + right - width) / 2, (top + bottom - height) / 2];
    for (const [name, line] of [["card", 7], ["bad", 3]]) {
      context.strokeStyle = colour(name);
      context.lineWidth = line;
      context.strokeRect(x, y, width, height);
    }
    const size = context.measureText(mark.label).width + 14;
    const textX = Math.max(area.x, Math.min(x - size - 4 > area.x ? x - size - 4 : x + 6, area.x + area.w - size));
    const isBeside = x - size - 4 > area.x || height > 40;
    const textY = Math.max(area.y + 11, Math.min(area.y + area.h - 11, y + height / 2 + (isBeside ? 0 : y < 40 ? 22 : -22)));
    if (taken.some((other) => Math.abs(other - textY) < 22)) continue;
    taken.push(textY);
    context.fillStyle = colour("bad");
    context.fillRect(textX, textY - 11, size, 22);
    context.fillStyle = colour("card");
    context.fillText(mark.label, textX + 7, textY + 1);
  }
  context.restore();
}

// The first and the last value of a bin, as text.
function spanOf(axis, bin, noun) {
  const first = axis.first + bin * axis.width;
  const last = Math.min(first + axis.width, axis.first + axis.size) - 1;
  return first === last ? `${noun} ${first}` : `${noun}s ${first} to ${last}`;
}

// `scale` has `strength` and `describe`, of a cell's value. `rows` has `name`, `tick` and `describe`.
function heatMap(parent, grid, scale, rows, marks = []) {
  const box = el("div", { class: rows.isTall ? "plot tall" : "plot" });
  const readout = el("div", { class: "readout" });
  parent.append(box, readout);
  const [from, to] = stepWindow(grid.x);
  const [bottom, top] = rows.range ?? [-0.5, grid.y.size - 0.5];
  const graph = plot(box, [[from, bottom], [to, top]], {
    fullWindow: [from, to],
    labels: ["step", "row"],
    xlabel: "step",
    ylabel: rows.name,
    valueRange: [bottom, top],
    strokeWidth: 0,
    highlightCircleSize: 0,
    drawPointCallback() {},
    drawGrid: false,
    axes: { x: stepAxis, y: { ticker: wholeTicks, axisLabelFormatter: rows.tick, axisLabelWidth: 56, pixelsPerLabel: 24 } },
    underlayCallback(context, area, chart) {
      paint(context, area, chart, grid, scale);
      drawMarks(context, area, chart, marks);
    },
  });
  box.onmousemove = (event) => {
    const [x, y] = graph.eventToDomCoords(event);
    const step = graph.toDataXCoord(x);
    const { code, column, row } = mostExtreme(grid, binsBetween(grid.x, step, step),
      binsBetween(grid.y, graph.toDataYCoord(y + 1), graph.toDataYCoord(y - 1)));
    const value = code === NO_DATA ? "no evidence" : code === NOT_FINITE ? "NaN or Inf" : scale.describe(code - ZERO);
    readout.textContent = `${spanOf(grid.x, column, "step")}, ${rows.describe(row)}: ${value}`;
  };
}
