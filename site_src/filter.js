// The detail view of one filter or concept.

/** @type {(layer: Layer, index: number) => HTMLElement | null} */
const getNote = (layer, index) => (layer.noun === "filter" ? document.getElementById(`note-${index}`) : null);

/** Selectable patch tiles, and a figure that shows the selected patch in its source image. @type {(study: Study, layer: Layer, kind: string, index: number, patches: Patch[]) => {renderTile: (patch: Patch) => HTMLElement, source: HTMLElement}} */
function createPatchSelector(study, layer, kind, index, patches) {
  const source = h("figure.source", { "aria-live": "polite" });
  const requested = patches.find((patch) => `${kind}-${patch.index}` === getUrlState().patch && patch.value !== null);
  const initial = requested ?? patches.find((patch) => patch.value !== null);

  /** @param {Patch} patch */
  async function showSource({ image: imageIndex, corner, value, centre: fieldCentre }) {
    const image = await loadImageDetails(study, imageIndex);
    const patchCentre = corner.map((start, axis) => start + layer.patch[axis] / 2);
    const centre = fieldCentre ?? patchCentre;
    const renderBox = (style, size, boxCentre = centre) => setPosition(h(style), boxCentre.map((value, axis) => value - size[axis] / 2), size, study.shape);
    const hasConceptMap = image.picture >= 0 && study.layers.some(({ noun }) => noun === "concept");
    const conceptMapParams = { image: image.name, depth: layer.sibling !== null ? layer.name : "", spot: centre.map(Math.round) };
    const isLargeField = layer.field.some((side, axis) => 2 * side > study.shape[axis]);
    setChildren(source,
      h("span.window", {}, renderImage(study, image), renderBox("span.box", layer.patch, patchCentre),
        isLargeField && renderBox("span.box.ring", study.shape.slice(0, 2).map((side) => side / 10))),
      h("figcaption", {}, h("b", {}, renderImagesLink(study, image.name, { image: image.name })), h("br"),
        `Activation ${formatNumber(value)}${isLargeField ? ", at the ring" : ""}. `, renderPredictionSentence(study, image),
        hasConceptMap && [" ", renderImagesLink(study, "Other activations near here", conceptMapParams)]));
  }

  /** @param {Patch} patch */
  function renderTile(patch) {
    if (patch.value === null) return h("span.caption", {}, "no activation");
    const content = [h("span.veiled", {}, renderPatch(study, layer, kind, index, patch, patches.length), renderActivationMask(layer, patch)),
      h("span.caption", {}, h("b", {}, formatNumber(patch.value)), ` ${study.names[patch.group] ?? ""}`)];
    if (!study.imageSheets) return h("span.tile", {}, content);
    const onclick = ({ currentTarget }) => {
      currentTarget.closest("section").querySelector("[aria-pressed=true]")?.setAttribute("aria-pressed", "false");
      currentTarget.setAttribute("aria-pressed", true);
      updateUrlState({ patch: `${kind}-${patch.index}` });
      showSource(patch);
    };
    return h("button.tile", { onclick, "aria-pressed": patch === initial }, content);
  }

  if (study.imageSheets && initial) loadWhenVisible(source, () => showSource(initial));
  return { renderTile, source };
}

/** @type {(study: Study, layer: Layer, index: number, filter: Filter) => Child} */
function renderFilterView(study, layer, index, filter) {
  function renderTopPatches(...sidebar) {
    const patches = getRows(filter.top);
    const valid = patches.filter(({ value }) => value !== null);
    const { renderTile, source } = createPatchSelector(study, layer, "top", index, patches);
    const reason = study.imageSheets ? "no other image activated it" : "no other image that activated it was within the disclosure limit";
    return h("div.columns", {},
      valid.length > 0 && renderSection("Top patches",
        `The highest activation first, each with its value and any label.${study.imageSheets ? " Choose one to see it in its image." : ""}`
          + (valid.length < Math.min(study.top, study.scanned) ? ` There are only ${valid.length}, because ${reason}.` : ""),
        layer.surround && study.imageSheets && h("div.controls", {}, renderCheckbox("Dim activations below half of the maximum", "dim", () => {})),
        h("div.tiles", { style: layer.style }, valid.map(renderTile))),
      h("div", {}, source, sidebar));
  }

  function renderWeakerPatches() {
    if (!filter.weaker || filter.silent) return false;
    const patches = getRows(filter.weaker);
    const rowLength = patches.length / study.quantiles.length;
    const { renderTile, source } = createPatchSelector(study, layer, "weaker", index, patches);
    return h("div.columns", {},
      renderSection("Weaker activations", "Top patches are extremes. These are its maxima in typical images, from a random sample.",
        study.quantiles.map((quantile, row) => [
          h("p.caption", {}, `Stronger than about ${100 * quantile}% of images`),
          h("div.tiles", { style: `--side:${rowLength}` }, patches.slice(row * rowLength, (row + 1) * rowLength).map(renderTile)),
        ])),
      source);
  }

  function renderHistogram() {
    const { start, width, counts } = filter.histogram;
    const maxCount = Math.max(...counts);
    const [low, high] = [formatNumber(start), formatNumber(start + width * counts.length)];
    return !filter.silent && renderSection("Activations", "Images by their maximum activation. Heights are on a square-root scale.",
      h("div.histogram", { role: "img", "aria-label": `Histogram from ${low} to ${high}` },
        counts.map((count, bin) => h("span", {
          style: `height:${100 * Math.sqrt(count / maxCount)}%`,
          title: `${count} images from ${formatNumber(start + bin * width)}`,
        }))),
      h("div.ends.caption", {}, h("span", {}, low), h("span", {}, high)),
      h("p", {}, `It is active somewhere in ${formatPercent(filter.imageRate)} of the images, `
        + `and at ${formatPercent(filter.firingRate)} of sampled ${layer.noun === "filter" ? "positions" : "max-norm positions"}.`));
  }

  function renderClassProfile() {
    const means = filter.profileMeans;
    const minimum = Math.min(0, ...means);
    return means.length > 1 && !filter.silent
      && renderSection("Classes", "The mean of the maximum activation over each class's images.",
        h("ol.bars", {}, filter.profileGroups.map((group, rank) => renderBar({
          label: renderClassLink(study, group),
          share: (means[rank] - minimum) / (means[0] - minimum || 1),
          figure: formatNumber(means[rank]),
        }))));
  }

  const optimisedInput = filter.synthesised !== null && renderSection("Activation maximisation",
    `An input optimised by gradient ascent for this filter. Its activation is ${formatNumber(filter.synthesised)}.`,
    h("img.crisp.half", { src: `pictures/${layer.slug}-made-${index}.png`, alt: "The optimised input" }));
  const kernel = layer.kernel && renderSection("Kernel", "Its weights as an image: grey is zero, lighter is positive.",
    h("div.half", { role: "img", "aria-label": "The kernel" },
      renderSprite(locateSprite(layer.kernel.sheets, index), layer.kernel.size)));
  /** @type {(title: string, hint: string, links: Link[]) => Child} */
  const renderLinks = (title, hint, links) => links.length > 0 && renderSection(title, hint,
    renderExpandableList("div.row", links, 6, (link) => renderFilterCard(study, link, `${link.value > 0 ? "+" : "−"}${formatNumber(Math.abs(link.value))}`)));
  const patches = `${layer.circuitPatches === 1 ? "one" : `up to ${layer.circuitPatches}`} of its top patches`;
  const note = getNote(layer, index);
  const getOutputLinks = (noun) => filter.feeds.filter((link) => study.layers[link.layer].noun === noun);
  const similar = filter.similar.map((other, rank) => ({ layer: study.layers.indexOf(layer), filter: other, value: filter.correlations[rank] }));

  return [
    note && h("div.notice", {}, [...note.cloneNode(true).childNodes]),
    filter.silent && h("p.notice", {}, `This ${layer.noun} was inactive or constant on ${study.scanned} images`
      + (layer.silenceIsProof ? ", so it is dead." : ", which are too few to prove it dead.")),
    filter.border && h("p.notice", {}, `This ${layer.noun} has its maximum on the image border far more often than expected by chance.`),
    renderTopPatches(optimisedInput, kernel),
    renderWeakerPatches(),
    h("div.columns", {}, renderHistogram(), renderClassProfile()),
    layer.noun === "concept" ? renderLinks("Top filters", "The filters with the largest weights in this concept's direction, a unit vector.", filter.inputs) : [
      renderLinks("Excited by", `The earlier filters with the largest positive attribution at ${patches} (activation times gradient).`,
        filter.inputs.filter(({ value }) => value > 0).slice(0, 4)),
      renderLinks("Inhibited by", "The earlier filters with the largest negative attribution there.",
        filter.inputs.filter(({ value }) => value < 0).reverse().slice(0, 4)),
      renderLinks("Downstream filters", "Later filters that have this one among their strongest inputs.", getOutputLinks("filter")),
      renderLinks("Concepts", "The concepts in which this filter has a large weight.", getOutputLinks("concept")),
      renderLinks("Similar filters", "By their correlation with this one over sampled positions.", similar.filter(({ value }) => value > 0)),
    ],
    filter.photos.length > 0 && renderSection("Photos", "This filter is among the top contributors to a prediction for these.",
      renderExpandableList("div.row.photos", filter.photos, 12, (imageIndex) => h("a.card", { href: getPhotoUrl(study, imageIndex) },
        h("img", { loading: "lazy", src: `pictures/photo-${imageIndex}.jpg`, alt: "" }),
        h("span.caption", {}, study.photos[imageIndex].name)))),
  ];
}
