// The detail view of one photo: every method's heat maps, and the top contributing filters for each target.

/** Maps a channel `index` of the concatenated branches to its layer and filter. @type {(layer: HeatmapLayer, index: number) => FilterRef} */
function resolveBranchFilter({ branches }, index) {
  let filter = index;
  for (const { filters, layer } of branches) {
    if (filter < filters) return { layer, filter };
    filter -= filters;
  }
  return { layer: null, filter };
}

/** @type {(study: Study, photoIndex: number) => string} */
const getPhotoUrl = (study, photoIndex) => (study.hasOwnPhotos
  ? buildUrl({ photo: study.photos[photoIndex].name }, "photos.html")
  : buildUrl({ image: study.photos[photoIndex].name }, "images.html"));

/** @type {(study: Study, photoIndex: number, photo: Photo) => Child} */
function renderPhotoExplorer(study, photoIndex, photo) {
  const renderPhoto = (alt) => h("img", { src: `pictures/photo-${photoIndex}.jpg`, alt });
  const { inputBox, targets, scores } = photo;
  const [heatmapFigure, pickerPanel, contributorsPanel] = [h("figure"), h("div"), h("div")];
  const methods = Object.keys(photo.layers[0].maps);
  const defaultMethod = methods.find((method) => method === study.trustedMethod) ?? study.method;

  // The URL's selection. `missing` names a requested layer or target that this photo lacks.
  function getSelected() {
    const { method = defaultMethod, layer, target, opacity = study.alpha } = getUrlState();
    const layerIndex = study.heatmapLayers.findIndex(({ name }) => name === layer);
    const rank = targets.indexOf(Number(target));
    const missing = [layer !== undefined && layerIndex < 0 && `layer ${layer}`, target !== undefined && rank < 0 && `output ${target}`];
    return { method, layerIndex: Math.max(layerIndex, 0), rank: Math.max(rank, 0), opacity: Number(opacity), missing: missing.find(Boolean) };
  }

  function updateHeatmap() {
    const { method, layerIndex, rank: selectedRank, opacity, missing } = getSelected();
    const { name } = study.heatmapLayers[layerIndex];
    const map = photo.layers[layerIndex].maps[method];
    const label = study.methods[method]?.label ?? method;
    if (missing || !map) {
      const reason = methods.includes(method) ? `is computed only at ${study.heatmapLayers[0].name}` : "was not computed for this photo";
      return setChildren(heatmapFigure, h("p.notice", {}, missing ? `This photo has no map of ${missing}.` : `${label} ${reason}.`));
    }
    const [byClass, { ramp }] = [method !== "mean_activation", study.methods[method]];
    const rank = byClass ? selectedRank : 0;
    const stops = study.ramps[ramp].map(([r, g, b, a]) => `rgb(${r} ${g} ${b} / ${a / 255})`);
    const legend = study.hasClasses ? "Hotter is a higher attribution to the class; all classes share this scale." : "Hotter raises the value more.";
    return setChildren(heatmapFigure,
      h("span.layered", {}, renderPhoto("The photo under its heat map"), renderHeatmap(study, map, { rank, ramp, inputBox, opacity })),
      h("figcaption", {},
        h("span.ramp", { style: `background:linear-gradient(90deg,${stops}),#808080` }),
        h("span.ends", {}, h("span", {}, "0 or less"), h("span", {}, `${formatNumber(map.scales[rank])} or more`)),
        !decodeLevels(map, rank).some(Boolean) && h("b", {}, "This map has no positive attribution. "),
        `${label} at ${name}. `, byClass ? legend : "Brighter is a higher mean activation, whatever the prediction.",
        inputBox[1].some((extent) => extent < 0.999) && " The network's input is a centre crop of this photo.",
        study.isTested && [" ", h("a", { href: "trust.html" }, study.trustedMethod
          ? `${study.methods[study.trustedMethod].label} scored best of the methods that passed the faithfulness tests.`
          : "No method passed the faithfulness tests for this model.")]));
  }

  function updateContributors() {
    const { layerIndex, rank } = getSelected();
    const cards = photo.layers[layerIndex].contributors[rank]?.map(({ filter: index, share, map }) => {
      const { layer, filter } = resolveBranchFilter(study.heatmapLayers[layerIndex], index);
      const activationMap = h("span.layered", {}, renderPhoto(`Activation map of filter ${filter}`), renderHeatmap(study, map, { inputBox, side: 160 }));
      const caption = h("span.caption", {}, h("b", {}, formatPercent(share)), ` filter ${filter}`);
      if (layer === null) return h("div", {}, activationMap, caption);
      const page = study.layers[layer];
      return h("a.card", { href: getFilterUrl(study, page, filter) }, h("span.beside", {}, activationMap, renderMosaic(page, filter)), caption);
    });
    const hasScan = study.layers.length > 0;
    setChildren(contributorsPanel, cards && renderSection(`Why ${study.names[targets[rank]]}?`,
      cards.length
        ? `The filters of ${study.heatmapLayers[layerIndex].name} with the largest fractions of the positive attribution: `
          + `each one's activation map${hasScan ? ", and its top patches" : ""}.`
        : "No filter has a positive attribution.",
      h(hasScan ? "div.row.wide" : "div.row.steps", {}, cards)));
  }

  function updateCellPicker() {
    const { layerIndex } = getSelected();
    const { maps, strongest, strongestValues } = photo.layers[layerIndex];
    const cellDetails = h("div", { "aria-live": "polite" });
    /** @param {Pair} cell */
    const onSelect = ([row, column]) => {
      const cards = strongest[row][column].map((filter, rank) => strongestValues[row][column][rank] > 0
        && renderFilterCard(study, resolveBranchFilter(study.heatmapLayers[layerIndex], filter), formatNumber(strongestValues[row][column][rank])));
      setChildren(cellDetails, cards.some(Boolean) ? h("div.tiles", { style: "--side:3" }, cards) : h("p.caption", {}, "No filter is active here."));
    };
    setChildren(pickerPanel,
      renderCellPicker(renderPhoto(study.photos[photoIndex].name), [strongest.length, strongest[0].length], maps.mean_activation.extent, onSelect),
      h("p.hint", {}, "Point at a position for its most active filters; a click pins it."), cellDetails);
  }

  const updateAll = () => [updateHeatmap(), updateCellPicker(), updateContributors()];
  const oninput = ({ target }) => {
    updateUrlState({ opacity: target.value });
    updateHeatmap();
  };
  updateAll();
  return [
    h("div.controls", {},
      targets.length > 0 && renderSelect(study.hasClasses ? "Class" : "Output", "target", targets.map((target, rank) => [target,
        `${study.names[target]} ${formatScore(study, scores[rank])}${target === photo.label ? " (label)" : ""}`]), updateAll),
      renderSelect("Method", "method", [...new Set([defaultMethod, ...methods])].map((key) => [key, study.methods[key].label]), updateHeatmap),
      renderSelect("Layer", "layer", study.heatmapLayers.map(({ name }) => [name, name]), updateAll),
      h("label", {}, h("span", {}, "Opacity"),
        h("input", { type: "range", min: 0, max: 1, step: 0.05, value: getSelected().opacity, oninput }))),
    h("div.columns", {}, heatmapFigure, pickerPanel),
    contributorsPanel,
  ];
}

/** Wraps `picture` with a marker that the pointer or the arrow keys move over `grid`. @type {(picture: Node, grid: Pair, extent: Box, onSelect: (cell: Pair, marker: HTMLElement) => void) => HTMLElement} */
function renderCellPicker(picture, grid, extent, onSelect) {
  const marker = h("span.box");
  const size = grid.map((count, axis) => extent[1][axis] / count);
  let cell = [-1, -1];
  let isPinned = false; // set by a click, so that the pointer can move to the results

  function selectCell(requested) {
    const next = requested.map((value, axis) => Math.min(Math.max(Math.floor(value), 0), grid[axis] - 1));
    if (String(next) === String(cell)) return;
    cell = next;
    onSelect(cell, setPosition(marker, size.map((side, axis) => extent[0][axis] + side * cell[axis]), size, [1, 1]));
  }

  function followPointer(event) {
    const box = event.currentTarget.getBoundingClientRect();
    const fractions = [(event.clientY - box.top) / box.height, (event.clientX - box.left) / box.width];
    selectCell(fractions.map((fraction, axis) => (fraction - extent[0][axis]) / size[axis]));
  }

  selectCell(grid.map((count) => count / 2));
  return h("div.layered.pointable", {
    tabindex: 0, role: "group", "aria-label": "Arrow keys move the marker.", "data-arrows": "",
    onpointermove: (event) => isPinned || followPointer(event),
    onclick: (event) => { isPinned = true; followPointer(event); },
    onpointerenter: () => { isPinned = false; },
    onkeydown: (event) => {
      const move = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
      if (!move) return;
      event.preventDefault();
      selectCell(cell.map((value, axis) => value + move[axis]));
    },
  }, picture, marker);
}

views.photos = (study) => {
  const names = study.photos.map(({ name }) => name);
  async function renderItem(name) {
    const photoIndex = names.indexOf(name);
    /** @type {Photo} */
    const photo = await loadData(`photo-${photoIndex}`);
    const prediction = { answer: photo.targets[0], score: photo.scores[0], label: photo.label };
    return [
      h("p", {}, renderPredictionSentence(study, prediction)),
      renderPhotoExplorer(study, photoIndex, photo),
    ];
  }
  return startRouter({
    overviewLabel: "All photos",
    renderOverview: () => {},
    kinds: { photo: { hasItem: (name) => names.includes(name), listItems: () => names, getTitle: (name) => name, renderItem } },
  });
};
