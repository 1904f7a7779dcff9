// Interaction: one camera for all panels of an input, the controls, and input selection in a batch.

const decodeArray = (base64, ArrayType) => new ArrayType(Uint8Array.from(atob(base64), (character) => character.charCodeAt(0)).buffer);

function decodeCloud(cloud) {
  return {
    positions: Float32Array.from(decodeArray(cloud.positions, Int16Array), (value) => value / 32767),
    normals: decodeArray(cloud.normals, Int8Array),
    radii: decodeArray(cloud.radii, Uint8Array),
    radiusStep: cloud.radiusStep,
    outliers: decodeArray(cloud.outliers, Uint8Array),
    scalars: Object.fromEntries(Object.entries(cloud.scalars).map(([name, base64]) => [name, decodeArray(base64, Uint8Array)])),
  };
}

// Rotate `vector` by `angle` radians about the unit vector `axis`, with Rodrigues' formula.
function rotateVector(vector, axis, angle) {
  const cos = Math.cos(angle), sin = Math.sin(angle), axial = dot(axis, vector) * (1 - cos);
  const cross = [0, 1, 2].map((i) => axis[(i + 1) % 3] * vector[(i + 2) % 3] - axis[(i + 2) % 3] * vector[(i + 1) % 3]);
  return vector.map((component, i) => component * cos + cross[i] * sin + axis[i] * axial);
}

class Camera {
  constructor(view, vertical) {
    Object.assign(this, { view, vertical, axes: view.axes, target: [0, 0, 0], zoom: 1 });
  }

  orbitBy(dx, dy) {
    this.axes = this.axes.map((axis) => rotateVector(axis, this.vertical, -dx / 150));
    this.axes = this.axes.map((axis) => rotateVector(axis, this.axes[0], -dy / 150));
  }

  panBy(dx, dy, canvas) {
    const scale = Math.min(canvas.clientWidth / this.view.halfWidth, canvas.clientHeight / this.view.halfHeight) / 2;
    const [right, up] = this.axes;
    this.target = this.target.map((component, i) => component - (dx * right[i] - dy * up[i]) / (scale * this.zoom));
  }

  zoomBy(factor) {
    this.zoom = Math.min(Math.max(this.zoom * factor, 0.2), 50);
  }
}

function addFigure(parent, title) {
  const figure = parent.appendChild(document.createElement("figure"));
  const caption = figure.appendChild(document.createElement("figcaption"));
  const canvas = figure.appendChild(document.createElement("canvas"));
  const subtitle = document.createElement("span");
  caption.append(`${title} `, subtitle);
  return { canvas, subtitle };
}

function bindCameraControls(canvas, getCamera, requestRedraw) {
  const keyOffsets = { ArrowLeft: [-20, 0], ArrowRight: [20, 0], ArrowUp: [0, -20], ArrowDown: [0, 20] };
  const keyZoomFactors = { "+": 1.25, "=": 1.25, "-": 0.8 };
  const moveCamera = (event, dx, dy) =>
    event.shiftKey || event.buttons & 6 ? getCamera().panBy(dx, dy, canvas) : getCamera().orbitBy(dx, dy);
  canvas.tabIndex = 0;
  canvas.oncontextmenu = (event) => event.preventDefault();
  canvas.onpointerdown = (event) => canvas.setPointerCapture(event.pointerId);
  canvas.onpointerup = () => requestRedraw();
  canvas.onpointermove = (event) => {
    if (!canvas.hasPointerCapture(event.pointerId)) return;
    moveCamera(event, event.movementX, event.movementY);
    requestRedraw(true);
  };
  canvas.onwheel = (event) => {
    event.preventDefault();
    getCamera().zoomBy(Math.exp(-event.deltaY / 500));
    requestRedraw();
  };
  canvas.onkeydown = (event) => {
    if (event.ctrlKey || event.metaKey || !(event.key in keyOffsets || event.key in keyZoomFactors)) return;
    event.preventDefault();
    if (event.key in keyOffsets) moveCamera(event, ...keyOffsets[event.key]);
    else getCamera().zoomBy(keyZoomFactors[event.key]);
    requestRedraw();
  };
}

function startViewer(element, preview, unit) {
  const findElement = (selector) => element.querySelector(selector), findControl = (name) => findElement(`[name=${name}]`);
  for (const view of [preview.whole, preview.closeUp]) view.clouds = view.clouds.map(decodeCloud);
  const titles = preview.panels.map(({ title }) => title), scalarNames = Object.keys(preview.scales);
  const cloudFigures = titles.map((title) => addFigure(findElement(".clouds"), title));
  const sectionFigures = titles.map((title) => addFigure(findElement(".sections"), title));
  findControl("color").append(...scalarNames.map((name) => new Option(name)), new Option("Shading only", ""));
  drawColormap(findElement(".legend canvas"));

  let camera, animationFrameId;
  function drawPanels(isDragging) {
    const [pointSize, offset, verticalScale] = ["size", "offset", "stretch"].map((name) => findControl(name).valueAsNumber);
    const style = { scalarName: findControl("color").value, pointSize, verticalScale, isDragging, unit };
    cloudFigures.forEach(({ canvas, subtitle }, panelIndex) => {
      const cloud = camera.view.clouds[panelIndex], { pointCount } = preview.panels[panelIndex];
      subtitle.textContent = `${cloud.radii.length.toLocaleString("en")} of ${pointCount.toLocaleString("en")} points shown`;
      drawCloud(canvas, camera.view, cloud, camera, style);
    });
    if (isDragging) return;
    const { closeUp, section } = preview;
    const sectionPoints = closeUp.clouds.map((cloud) => selectSectionPoints(closeUp, cloud, section, offset));
    sectionFigures.forEach(({ canvas, subtitle }, panelIndex) => {
      subtitle.textContent = `${formatLength(section.thickness, unit)} thick` + (verticalScale > 1 ? `, height × ${verticalScale}` : "");
      drawSection(canvas, closeUp, closeUp.clouds[panelIndex], sectionPoints[panelIndex], sectionPoints.flat(), style);
    });
    const histogramName = style.scalarName || scalarNames[0];
    findElement(".legend").hidden = !style.scalarName;
    findElement(".legend span").textContent = `≥ ${formatLength(preview.scales[histogramName].maxValue, unit)}`;
    findElement(".histogram-title").textContent = `${histogramName}: fraction of points`;
    drawHistogram(findElement(".histogram"), preview.scales[histogramName], titles);
  }
  function requestRedraw(isDragging = false) {
    cancelAnimationFrame(animationFrameId);
    animationFrameId = requestAnimationFrame(() => element.clientWidth && drawPanels(isDragging));
  }
  function resetCamera() {
    camera = new Camera(preview[findControl("view").value], preview.vertical);
    requestRedraw();
  }

  for (const { canvas } of cloudFigures) bindCameraControls(canvas, () => camera, requestRedraw);
  element.oninput = ({ target }) => (target.name === "view" ? resetCamera() : requestRedraw());
  findControl("reset").onclick = resetCamera;
  new ResizeObserver(() => requestRedraw()).observe(element);
  resetCamera();
}

function showSelectedInput() {
  const articles = [...document.querySelectorAll("article")];
  const selected = articles.find(({ id }) => `#${id}` === location.hash) ?? articles[0];
  for (const article of articles) article.hidden = article !== selected;
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.getAttribute("href") === `#${selected.id}`;
  if (location.hash) selected?.scrollIntoView();
  const dataElement = selected?.querySelector("script");
  if (!dataElement) return;
  dataElement.remove();
  const { preview, change, unit } = JSON.parse(dataElement.textContent);
  if (change) startChangeViews(selected.querySelector(".change"), change, unit);
  if (preview) startViewer(selected.querySelector(".viewer"), preview, unit);
}

addEventListener("hashchange", showSelectedInput);
showSelectedInput();
