// Renders mosaics, patches and whole images from sprite sheets.

/** Must match generator/drawing/sheets.py. @param {Sheets} sheets @param {number} index */
function locateSprite({ stem, suffix, count, rows, columns, folder, share, order }, index) {
  const position = order.length ? order.indexOf(index) : index;
  const sheetIndex = Math.floor(position / (rows * columns));
  const slot = position % (rows * columns);
  const margin = (1 - share) / 2;
  return {
    file: `${folder}pictures/${stem}-${sheetIndex}.${suffix}`,
    row: (Math.floor(slot / columns) + margin) / share,
    column: ((slot % columns) + margin) / share,
    rows: Math.min(rows, Math.ceil(count / columns) - sheetIndex * rows) / share,
    columns: columns / share,
  };
}

const formatOffset = (index, count) => `${(100 * index) / (count - 1 || 1)}%`;

/** @type {(location: {file: string, row: number, column: number, rows: number, columns: number}, shape: number[]) => HTMLElement} */
function renderSprite({ file, row, column, rows, columns }, [height, width]) {
  const sprite = h(file.endsWith(".jpg") ? "span.sprite.smooth" : "span.sprite", {
    style: `aspect-ratio:${width}/${height};background-size:${100 * columns}% ${100 * rows}%;`
      + `background-position:${formatOffset(column, columns)} ${formatOffset(row, rows)}`,
  });
  return loadWhenVisible(sprite, () => { sprite.style.backgroundImage = `url(${file})`; });
}

/** @param {Layer} layer @param {number} filter */
function renderMosaic(layer, filter) {
  const label = `Top patches of ${layer.name} ${layer.noun} ${filter}`;
  return h("span.mosaic", { style: layer.style, role: "img", "aria-label": label },
    renderSprite(locateSprite(layer.sheets.top, filter), layer.patch));
}

/** @type {(study: Study, layer: Layer, index: number) => string} */
const getFilterUrl = (study, layer, index) => buildUrl({ [layer.noun]: index },
  `layer-${(layer.noun === "filter" ? layer : study.layers[Number(layer.sibling)]).slug}.html`);

/** @param {Study} study @param {FilterRef} reference @param {string} caption */
function renderFilterCard(study, { layer: layerIndex, filter }, caption) {
  if (layerIndex === null) return h("span.caption", {}, h("b", {}, caption), ` filter ${filter}`);
  const layer = study.layers[layerIndex];
  return h("a.card", { href: getFilterUrl(study, layer, filter) }, renderMosaic(layer, filter),
    h("span.caption", {}, h("b", {}, caption), ` ${layer.name} ${layer.noun} ${filter}`));
}

/** @type {(study: Study, image: {name: string, picture: number}) => HTMLElement} */
function renderImage({ imageSheets, shape }, { name, picture }) {
  if (!imageSheets || picture < 0) return h("span.absent", { style: `aspect-ratio:${shape[1]}/${shape[0]}` }, "no thumbnail");
  return Object.assign(renderSprite(locateSprite(imageSheets, picture), shape), { role: "img", ariaLabel: name });
}

// Positions `element` at `corner` with `size`, as percentages of `parentSize`.
function setPosition(element, corner, size, parentSize) {
  const [top, left, height, width] = [...corner, ...size.slice(0, 2)]
    .map((value, i) => `${(100 * value) / parentSize[i % 2]}%`);
  Object.assign(element.style, { position: "absolute", top, left, height, width });
  return element;
}

/** @type {(study: Study, layer: Layer, kind: string, filter: number, patch: Patch, count: number) => HTMLElement} */
function renderPatch(study, layer, kind, filter, { index, picture, corner }, count) {
  if (layer.cropsImages && picture >= 0) {
    return h("span.window", { style: `aspect-ratio:${layer.patch[1]}/${layer.patch[0]}` },
      setPosition(renderImage(study, { name: "A patch", picture }), corner.map((value) => -value), study.shape, layer.patch));
  }
  const side = Math.ceil(Math.sqrt(count));
  const { file, row, rows } = locateSprite(layer.sheets[kind], filter);
  return renderSprite({ file, row: row * side + Math.floor(index / side), column: index % side, rows: rows * side, columns: side },
    layer.patch);
}

/** Dims a patch except where the activation is at least half of its maximum. @type {(layer: Layer, patch: Patch) => Child} */
function renderActivationMask({ surround, patch }, { centre, corner, surround: bits }) {
  if (!surround || !centre) return false;
  const side = surround.side + 2; // one opaque cell of padding, so that the clear cells fade out
  const canvas = h("canvas", { width: side, height: side });
  const context = canvas.getContext("2d");
  context.fillRect(0, 0, side, side);
  for (let cell = 0; cell < surround.side ** 2; cell++) {
    if (bits & (1 << cell)) context.clearRect(1 + (cell % surround.side), 1 + Math.floor(cell / surround.side), 1, 1);
  }
  const size = surround.step.map((step) => step * side);
  return h("span.veil", {}, setPosition(canvas, size.map((length, axis) => centre[axis] - corner[axis] - length / 2), size, patch));
}
