// Software rendering on 2D canvases, which also work where WebGL does not, such as over a remote desktop.

const TEXT_COLOR = "#1c2733";
const OUTLIER_COLOR = [220, 30, 40];
const DEFAULT_COLOR = [190, 212, 235];
const SERIES_COLORS = ["#e08a1e", "#1660a8"];
const LIGHT_DIRECTION = [-0.42, 0.42, 0.8];
const COLOR_STOPS = [[62, 96, 178], [44, 158, 186], [92, 200, 130], [236, 222, 70], [245, 140, 40]];
const COLORMAP = Array.from({ length: 256 }, (_, level) => {
  const position = (level / 256) * (COLOR_STOPS.length - 1), stopIndex = Math.floor(position);
  const [start, end] = COLOR_STOPS.slice(stopIndex);
  return start.map((value, channel) => value + (end[channel] - value) * (position - stopIndex));
});

const dot = (a, b) => a[0] * b[0] + a[1] * b[1] + a[2] * b[2];
// The dot product of `axis` with vector `index` of a flat xyz array.
const dotAt = (axis, vectors, index) => axis[0] * vectors[3 * index] + axis[1] * vectors[3 * index + 1] + axis[2] * vectors[3 * index + 2];
const formatNumber = (value) => String(Number(value.toPrecision(3)));
const formatLength = (value, unit) => `${formatNumber(value)} ${unit}`.trim();
const getPointColor = (cloud, scalarName, index) =>
  cloud.outliers[index] ? OUTLIER_COLOR : COLORMAP[cloud.scalars[scalarName]?.[index]] ?? DEFAULT_COLOR;

// Clear `canvas`, and return its size and a context that both use CSS pixels.
function resetCanvas(canvas, pixelRatio = devicePixelRatio) {
  const { clientWidth: width, clientHeight: height } = canvas;
  canvas.width = Math.max(1, width * pixelRatio);
  canvas.height = Math.max(1, height * pixelRatio);
  const context = canvas.getContext("2d");
  context.scale(pixelRatio, pixelRatio);
  context.font = "12px system-ui, sans-serif";
  return { context, width, height };
}

function drawColormap(canvas, colors = COLORMAP) {
  const pixels = Uint8ClampedArray.from(colors.flatMap((color) => [...color, 255]));
  canvas.getContext("2d").putImageData(new ImageData(pixels, colors.length), 0, 0);
}

// Return the largest length up to `maxLength` that is 1, 2 or 5 times a power of ten.
function getRoundLength(maxLength) {
  const magnitude = 10 ** Math.floor(Math.log10(maxLength));
  return [5, 2, 1].map((digit) => digit * magnitude).find((candidate) => candidate <= maxLength) ?? magnitude;
}

function drawScaleBar(context, height, pixelsPerUnit, unit) {
  const length = getRoundLength(120 / pixelsPerUnit);
  context.fillStyle = "#fffc";
  context.fillRect(6, height - 32, Math.max(length * pixelsPerUnit, 44) + 12, 26);
  context.fillStyle = TEXT_COLOR;
  context.fillRect(12, height - 13, length * pixelsPerUnit, 2);
  context.fillText(formatLength(length, unit), 12, height - 18);
}

// Return the point index and depth of the nearest splat at each pixel, or -1 and Infinity if there is none.
function rasterizeSplats(cloud, projection, radiusScale, width, height) {
  const pointIndices = new Int32Array(width * height).fill(-1), depths = new Float32Array(width * height).fill(Infinity);
  const { xAxis, yAxis, depthAxis, originX, originY } = projection;
  for (let index = 0; index < cloud.radii.length; index++) {
    const x = originX + dotAt(xAxis, cloud.positions, index), y = originY + dotAt(yAxis, cloud.positions, index);
    const radius = Math.min(Math.max(cloud.radii[index] * radiusScale, cloud.outliers[index] ? 2 : 0.75), 16);
    const depth = dotAt(depthAxis, cloud.positions, index);
    for (let row = Math.max(0, Math.ceil(y - radius)); row <= Math.min(height - 1, y + radius); row++) {
      const halfChord = Math.sqrt(radius * radius - (row - y) * (row - y));
      const lastPixel = row * width + Math.min(width - 1, x + halfChord);
      for (let pixel = row * width + Math.max(0, Math.ceil(x - halfChord)); pixel <= lastPixel; pixel++) {
        if (depth < depths[pixel]) {
          depths[pixel] = depth;
          pointIndices[pixel] = index;
        }
      }
    }
  }
  return { pointIndices, depths };
}

function drawCloud(canvas, view, cloud, camera, style) {
  const pixelRatio = style.isDragging ? 1 : Math.max(1.5, Math.min(devicePixelRatio, 2));
  const { context, height: cssHeight } = resetCanvas(canvas, pixelRatio), { width, height } = canvas;
  const scale = (camera.zoom * Math.min(width / view.halfWidth, height / view.halfHeight)) / 2;
  const [right, up, towards] = camera.axes;
  const projection = {
    xAxis: right.map((component) => component * scale),
    yAxis: up.map((component) => -component * scale),
    depthAxis: towards.map((component) => -component * scale),
    originX: width / 2 - dot(right, camera.target) * scale,
    originY: height / 2 + dot(up, camera.target) * scale,
  };
  const { pointIndices, depths } = rasterizeSplats(cloud, projection, cloud.radiusStep * scale * style.pointSize, width, height);

  const light = [0, 1, 2].map((i) => dot(LIGHT_DIRECTION, camera.axes.map((axis) => axis[i])) / 127);
  const ambient = style.scalarName in cloud.scalars ? 0.6 : 0.4, depthScale = (width * Math.sqrt(camera.zoom)) / 20;
  const image = context.createImageData(width, height), pixels = image.data, neighborOffsets = [-1, 1, -width, width];
  for (let pixel = 0; pixel < depths.length; pixel++) {
    const index = pointIndices[pixel];
    if (index < 0) continue;
    // Eye-dome lighting: darken a pixel by its depth behind its four neighbors.
    let occlusion = 0;
    for (let i = 0; i < 4; i++) {
      const difference = depths[pixel] - depths[Math.min(Math.max(pixel + neighborOffsets[i], 0), depths.length - 1)];
      if (difference > 0) occlusion += Math.min(difference, depthScale);
    }
    const diffuse = dotAt(light, cloud.normals, index) * Math.sign(dotAt(towards, cloud.normals, index));
    const brightness = (ambient + (1 - ambient) * Math.max(diffuse, 0)) / (1 + occlusion / depthScale);
    const color = getPointColor(cloud, style.scalarName, index);
    for (let channel = 0; channel < 3; channel++) pixels[4 * pixel + channel] = color[channel] * brightness;
    pixels[4 * pixel + 3] = 255;
  }
  context.putImageData(image, 0, 0);

  if (view.closeUpMarker) {
    const { center, radius } = view.closeUpMarker;
    const x = projection.originX + dot(projection.xAxis, center), y = projection.originY + dot(projection.yAxis, center);
    context.arc(x / pixelRatio, y / pixelRatio, Math.max(4, (radius * scale) / pixelRatio), 0, 2 * Math.PI);
    context.strokeStyle = TEXT_COLOR;
    context.stroke();
  }
  drawScaleBar(context, cssHeight, scale / pixelRatio / view.radius, style.unit);
}

// Return the index and in-plane coordinates of each point of `cloud` within the cross-section at `offset`.
function selectSectionPoints(view, cloud, section, offset) {
  const [right, up, towards] = section.axes, halfThickness = section.thickness / view.radius / 2;
  return [...cloud.radii.keys()]
    .filter((index) => Math.abs(dotAt(towards, cloud.positions, index) - offset) <= halfThickness)
    .map((index) => ({ index, x: dotAt(right, cloud.positions, index), y: dotAt(up, cloud.positions, index) }));
}

function computeExtent(values) {
  const min = values.reduce((a, b) => Math.min(a, b), 1), max = values.reduce((a, b) => Math.max(a, b), -1);
  return { center: (min + max) / 2, length: 1.1 * Math.max(max - min, 0.1) };
}

// `allPanelPoints` holds the section points of every panel, so that the panels have the same scale.
function drawSection(canvas, view, cloud, points, allPanelPoints, style) {
  const { context, width, height } = resetCanvas(canvas);
  const yValues = allPanelPoints.map(({ y }) => y);
  const xExtent = computeExtent(allPanelPoints.map(({ x }) => x)), yExtent = computeExtent(yValues);
  const scale = Math.min(width / xExtent.length, height / yExtent.length);
  const centerY = style.verticalScale > 1 ? yValues.sort((a, b) => a - b)[yValues.length >> 1] : yExtent.center;
  for (const { index, x, y } of points) {
    const canvasX = width / 2 + (x - xExtent.center) * scale, canvasY = height / 2 - (y - centerY) * scale * style.verticalScale;
    context.fillStyle = `rgb(${getPointColor(cloud, style.scalarName, index).map((channel) => channel * 0.75)})`;
    context.beginPath();
    context.arc(canvasX, canvasY, 1.7 * style.pointSize, 0, 2 * Math.PI);
    context.fill();
  }
  drawScaleBar(context, height, scale / view.radius, style.unit);
}

function drawHistogram(canvas, { maxValue, histograms }, titles) {
  const { context, width, height } = resetCanvas(canvas);
  const left = 56, plotWidth = width - left - 36, bottom = height - 24, plotHeight = bottom - 28;
  const maxFraction = Math.max(...histograms.flat()) || 1;
  for (const tick of [0, 0.25, 0.5, 0.75, 1]) {
    const y = bottom - tick * plotHeight;
    context.fillStyle = "#e3e9ef";
    context.fillRect(left, y, plotWidth, 1);
    context.fillStyle = TEXT_COLOR;
    context.textAlign = "right";
    context.fillText(`${(100 * tick * maxFraction).toFixed(1)}%`, left - 6, y + 4);
    context.textAlign = "center";
    context.fillText((tick === 1 ? "≥ " : "") + formatNumber(tick * maxValue), left + tick * plotWidth, bottom + 18);
  }
  context.textAlign = "left";
  histograms.forEach((fractions, seriesIndex) => {
    context.fillStyle = SERIES_COLORS[seriesIndex] + "a0";
    const barWidth = plotWidth / fractions.length;
    fractions.forEach((fraction, binIndex) => {
      context.fillRect(left + binIndex * barWidth, bottom, barWidth - 1, (-fraction / maxFraction) * plotHeight);
    });
    if (histograms.length === 1) return;
    context.fillRect(left + 100 * seriesIndex, 4, 12, 12);
    context.fillStyle = TEXT_COLOR;
    context.fillText(titles[seriesIndex], left + 100 * seriesIndex + 18, 14);
  });
}
