// The map of a run's change from above, and the cross-sections through its largest changes.

const EMPTY_CELL = -128;
const MAX_LEVEL = 127;
const RISE_COLOR = [178, 90, 6], SINK_COLOR = [33, 84, 172], NEUTRAL_COLOR = [226, 230, 234];
const BEFORE_COLOR = "#9aa5b1", AFTER_COLOR = "#1c2733", OTHER_CLASS_COLOR = "#dde3e9";

const mixColors = (start, end, fraction) => start.map((value, channel) => value + (end[channel] - value) * fraction);

// `fraction` is the value over the color limit: from -1 to 1 for dZ, and from 0 to 1 for displacement.
function getMapColor(layerName, fraction) {
  const magnitude = Math.min(Math.abs(fraction), 1);
  if (layerName === "dz") return mixColors(NEUTRAL_COLOR, fraction > 0 ? RISE_COLOR : SINK_COLOR, magnitude);
  return COLORMAP[Math.floor(255 * magnitude)];
}

function getCellValue(map, cell) {
  const level = map.levels[cell];
  return level === EMPTY_CELL ? undefined : (level * Math.abs(level) * map.maxValue) / MAX_LEVEL ** 2;
}

function drawDot(context, x, y, radius, color) {
  context.fillStyle = color;
  context.beginPath();
  context.arc(x, y, radius, 0, 2 * Math.PI);
  context.fill();
}

function drawLine(context, start, end, color) {
  context.strokeStyle = color;
  context.beginPath();
  context.moveTo(...start);
  context.lineTo(...end);
  context.stroke();
}

// Return the function from canvas pixels to cell coordinates.
function drawMap(canvas, change, map, layerName, section, unit) {
  const { context, width, height } = resetCanvas(canvas), { columnCount, rowCount } = change;
  const scale = Math.min((width - 16) / columnCount, (height - 16) / rowCount);
  const left = (width - scale * columnCount) / 2, bottom = (height + scale * rowCount) / 2;
  const toPixel = (column, row) => [left + column * scale, bottom - row * scale];
  for (let cell = 0; cell < map.levels.length; cell++) {
    const value = getCellValue(map, cell);
    if (value === undefined) continue;
    context.fillStyle = `rgb(${getMapColor(layerName, value / map.colorLimit)})`;
    context.fillRect(...toPixel(cell % columnCount, Math.floor(cell / columnCount) + 1), scale + 0.5, scale + 0.5);
  }
  for (let i = 0; i < change.outliers.length; i += 2) {
    drawDot(context, ...toPixel(change.outliers[i] / 100, change.outliers[i + 1] / 100), 2.2, `rgb(${OUTLIER_COLOR})`);
  }
  const getEnd = (sign) => section.center.map((coordinate, axis) => {
    const offset = axis === section.axis ? (sign * section.halfLength) / change.cellSize : 0;
    return Math.min(Math.max(coordinate + offset, 0), axis ? rowCount : columnCount);
  });
  context.lineWidth = 1.5;
  drawLine(context, toPixel(...getEnd(-1)), toPixel(...getEnd(1)), TEXT_COLOR);
  context.beginPath();
  context.arc(...toPixel(...section.center), 7, 0, 2 * Math.PI);
  context.stroke();
  drawScaleBar(context, height, scale / change.cellSize, unit);
  return (x, y) => [(x - left) / scale, (bottom - y) / scale];
}

function drawMapLegend(legend, map, layerName, unit) {
  const isSigned = layerName === "dz", limit = formatLength(map.colorLimit, unit);
  const colors = Array.from({ length: 256 }, (_, level) => getMapColor(layerName, isSigned ? level / 127.5 - 1 : level / 255));
  drawColormap(legend.querySelector("canvas"), colors);
  legend.firstElementChild.textContent = isSigned ? `sank ≥ ${limit}` : "0";
  legend.lastElementChild.textContent = isSigned ? `rose ≥ ${limit}` : `≥ ${limit}`;
}

function decodeSection(section) {
  const decodePoints = (base64) => {
    const values = decodeArray(base64, Int16Array);
    return Array.from({ length: values.length / 2 }, (_, i) => [values[2 * i] * section.scale, values[2 * i + 1] * section.scale]);
  };
  const decodeSlab = ({ positions, classes, outliers }) => {
    const pointClasses = decodeArray(classes, Uint8Array), outlierIndices = new Set(decodeArray(outliers, Uint16Array));
    return decodePoints(positions).map((point, i) => ({ point, pointClass: pointClasses[i], isOutlier: outlierIndices.has(i) }));
  };
  const ends = decodePoints(section.lines.ends), lineClasses = decodeArray(section.lines.classes, Uint8Array);
  const lines = decodePoints(section.lines.starts).map((point, i) => ({ point, end: ends[i], pointClass: lineClasses[i] }));
  return { ...section, before: decodeSlab(section.before), after: decodeSlab(section.after), lines };
}

// Return the number of points drawn.
function drawChangeSection(canvas, section, { pointClass, zoom, stretch, unit }) {
  const { context, width, height } = resetCanvas(canvas);
  const [before, after, lines] = [section.before, section.after, section.lines].map((items) =>
    items.filter((item) => pointClass === null || item.pointClass === pointClass));
  const points = [...[...before, ...after].map(({ point }) => point), ...lines.map(({ end }) => end)];
  if (!points.length) return 0;
  const [xRange, zRange] = [0, 1].map((axis) => {
    const values = points.map((point) => point[axis]), min = Math.min(...values), max = Math.max(...values);
    return { center: (min + max) / 2, length: 1.1 * (max - min) || section.scale };
  });
  const scale = zoom * Math.min(width / xRange.length, height / zRange.length), zScale = scale * stretch;
  // Zooming and stretching close in on the change, which is at the origin, or on the class's point nearest to it.
  const focus = points.reduce((a, b) => (Math.hypot(...a) <= Math.hypot(...b) ? a : b));
  const selectCenter = (range, target, visibleLength) => {
    const maxOffset = Math.max(0, range.length - visibleLength) / 2;
    return Math.min(Math.max(target, range.center - maxOffset), range.center + maxOffset);
  };
  const centerX = selectCenter(xRange, focus[0], width / scale), centerZ = selectCenter(zRange, focus[1], height / zScale);
  const toPixel = ([x, z]) => [width / 2 + (x - centerX) * scale, height / 2 - (z - centerZ) * zScale];

  const step = getRoundLength(90 / zScale), decimals = Math.max(0, Math.min(20, -Math.floor(Math.log10(step))));
  const lowestZ = Math.ceil((section.centerZ + centerZ - height / 2 / zScale) / step) * step;
  for (let tick = 0; tick < height / zScale / step; tick++) {
    const z = lowestZ + tick * step, y = toPixel([0, z - section.centerZ])[1];
    drawLine(context, [0, y], [width, y], "#e9eef3");
    context.fillStyle = "#5a6876";
    context.fillText(`${z.toFixed(decimals)} ${unit}`, 4, y - 3);
  }
  context.lineWidth = 1.5;
  for (const { point } of section.before) drawDot(context, ...toPixel(point), 1.5, OTHER_CLASS_COLOR);
  for (const { point, end } of lines) drawLine(context, toPixel(point), toPixel(end), `rgb(${end[1] > point[1] ? RISE_COLOR : SINK_COLOR})`);
  for (const [items, color, radius] of [[before, BEFORE_COLOR, 2.2], [after, AFTER_COLOR, 1.5]]) {
    for (const { point, isOutlier } of items) drawDot(context, ...toPixel(point), isOutlier ? 3 : radius, isOutlier ? `rgb(${OUTLIER_COLOR})` : color);
  }
  drawScaleBar(context, height, scale, unit);
  return before.length;
}

function startChangeViews(element, change, unit) {
  const findElement = (selector) => element.querySelector(selector), findControl = (name) => findElement(`[name=${name}]`);
  const sections = change.sections.map(decodeSection), mapCanvas = findElement(".map canvas"), readout = findElement(".map span");
  change.outliers = decodeArray(change.outliers, Int16Array);
  for (const map of change.groups.flatMap(({ maps }) => Object.values(maps))) map.levels = decodeArray(map.levels, Int8Array);
  findControl("class").append(...change.groups.map(({ label }, index) => new Option(label, index)));
  findControl("class").value = change.groups.findIndex((group) => group.class === change.initialClass);
  findControl("section").append(...sections.map(({ label }, index) => new Option(label, index)));

  function drawViews() {
    if (!element.clientWidth) return;
    const group = change.groups[findControl("class").value], section = sections[findControl("section").value];
    const layerName = findControl("layer").value, map = group.maps[layerName];
    const [zoom, stretch] = [2 ** findControl("zoom").valueAsNumber, findControl("exaggeration").valueAsNumber];
    const toCell = drawMap(mapCanvas, change, map, layerName, section, unit);
    drawMapLegend(findElement(".legend"), map, layerName, unit);
    const pointCount = drawChangeSection(findElement(".slab canvas"), section, { pointClass: group.class, zoom, stretch, unit });
    findElement(".slab span").textContent =
      `${formatLength(section.thickness, unit)} thick, ${pointCount} input points` + (stretch > 1 ? `, height × ${stretch}` : "");
    mapCanvas.onpointerleave = () => (readout.textContent = `cells of ${formatLength(change.cellSize, unit)}`);
    mapCanvas.onpointerleave();
    mapCanvas.onpointermove = ({ offsetX, offsetY }) => {
      const [column, row] = toCell(offsetX, offsetY).map(Math.floor);
      const isInside = column >= 0 && column < change.columnCount && row >= 0 && row < change.rowCount;
      const value = isInside ? getCellValue(map, row * change.columnCount + column) : undefined;
      if (value === undefined) return mapCanvas.onpointerleave();
      const decimals = Math.max(0, Math.min(20, 1 - Math.floor(Math.log10(change.cellSize))));
      const position = change.origin?.map((start, axis) => (start + ([column, row][axis] + 0.5) * change.cellSize).toFixed(decimals));
      readout.textContent = formatLength(value, unit) + (position ? ` at ${position.join(", ")}` : "");
    };
  }
  element.oninput = drawViews;
  new ResizeObserver(drawViews).observe(element);
  drawViews();
}
