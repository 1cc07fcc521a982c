// The image browser, and the detail view of one image.
const IMAGES_PER_PAGE = 60;

/** Excludes unreadable images, whose prediction is negative. @type {(dataUrl?: URL) => Promise<ImageRow[]>} */
const loadImageRows = async (dataUrl) => {
  const data = await loadData("images", dataUrl);
  data.rows ??= getRows(data.table).filter((row) => row.answer >= 0);
  return data.rows;
};

/** @type {(study: Study, index: number) => Promise<ImageDetails>} */
const loadImageDetails = async (study, index) =>
  getRow(await loadData(`images-${Math.floor(index / study.imagesAShard)}`, getDataUrl(study.slug)), index % study.imagesAShard);

/** The thumbnail overlaid with the heat map of its prediction (`rank` 0) or its label (`rank` 1). @type {(study: Study, image: ImageFacts, rank: number, side: number) => HTMLElement} */
function renderOverlay(study, image, rank, side) {
  const frame = h("span.layered", {}, renderImage(study, image));
  return image.picture < 0 ? frame : loadWhenVisible(frame, async () => {
    const { grid, levels } = await loadData(`maps-${Math.floor(image.picture / study.imagesAShard)}`, getDataUrl(study.slug));
    const map = { grid, extent: study.heatmapLayers[0].extent, scales: [], levels: levels[image.picture % study.imagesAShard] };
    frame.append(renderHeatmap(study, map, { rank, side }));
  });
}

/** @type {(study: Study, image: ImageFacts, getOptions?: {href?: string, withMap?: unknown}) => HTMLElement} */
const renderImageCard = (study, image, { href = buildUrl({ image: image.name }, "images.html"), withMap } = {}) =>
  h("a.card", { href, "data-item": `image ${image.name}` },
    withMap ? renderOverlay(study, image, 0, 112) : renderImage(study, image),
    h("span.caption", {}, renderPrediction(study, image), h("small", {}, image.name)));

views.worst = async (study) => {
  const { images } = (await loadData("images")).groups.find(({ key }) => key === "regression-error");
  const worst = await Promise.all(images.slice(0, 12).map((index) => loadImageDetails(study, index)));
  setChildren(queryElement("#view"), h("div.row", {}, worst.map((image) => renderImageCard(study, image, { withMap: true }))));
};

views.images = async (study) => {
  const images = await loadImageRows();
  /** @type {ImageGroup[]} */
  const groups = (await loadData("images")).groups;
  const byName = new Map(images.toReversed().map((image) => [image.name, image]));
  const byIndex = new Map(images.map((image) => [image.index, image]));
  const hasLabels = images.some((image) => isScored(study, image));
  const countError = (image) => Number(isMisclassified(study, image));

  /** @type {Record<string, (image: ImageRow) => boolean>} */
  const outcomes = {
    right: (image) => isScored(study, image) && !isMisclassified(study, image),
    wrong: (image) => isMisclassified(study, image),
    "not scored": (image) => !isScored(study, image),
  };
  /** @type {Record<string, (image: ImageRow) => boolean>} */
  const confidences = {
    "under 50": ({ score }) => score < 0.5,
    "50 to 90": ({ score }) => score >= 0.5 && score < 0.9,
    "90 or more": ({ score }) => score >= 0.9,
    "99 or more": ({ score }) => score >= 0.99,
  };
  const [descendingLabel, ascendingLabel] = study.hasClasses ? ["most confident", "least confident"] : ["highest value", "lowest value"];
  /** @type {Record<string, (a: ImageRow, b: ImageRow) => number>} */
  const comparators = {
    ...(hasLabels && { "mistakes first": (a, b) => countError(b) - countError(a) || b.score - a.score }),
    ...("error" in images[0] && { "largest error": (a, b) => (b.error ?? -1) - (a.error ?? -1) }),
    name: (a, b) => a.index - b.index,
    ...(study.targets > 0 && { [descendingLabel]: (a, b) => b.score - a.score, [ascendingLabel]: (a, b) => a.score - b.score }),
  };

  function getSortedImages() {
    const { label, answer, outcome, confidence, group, name, sort } = getUrlState();
    const matches = createMatcher(name);
    const passesFilter = (entries, key, image) => key === undefined || entries[key]?.(image);
    const members = group === undefined ? images
      : /** @type {ImageRow[]} */ (groups.find(({ key }) => key === group)?.images.map((index) => byIndex.get(index)) ?? []);
    const matching = members.filter((image) => [undefined, String(image.label)].includes(label)
      && [undefined, String(image.answer)].includes(answer)
      && passesFilter(outcomes, outcome, image) && passesFilter(confidences, confidence, image) && matches(image.name));
    // Without `sort`, a finding's images keep the finding's order.
    return group !== undefined && sort === undefined ? matching : matching.sort(comparators[sort ?? ""] ?? Object.values(comparators)[0]);
  }

  function renderGrid() {
    const matching = getSortedImages();
    const { visible, links } = paginate(matching, IMAGES_PER_PAGE);
    const { maps } = getUrlState();
    setChildren(queryElement("#results"),
      h("p.caption", { role: "status" }, `${matching.length.toLocaleString("en")} of ${formatCount(images.length, "image")}`,
        maps && `. ${study.methods[study.method].label} at ${study.heatmapLayers[0].name}; the contour marks half of the maximum.`),
      h("div.sheet", {}, visible.map((image) => renderImageCard(study, image, { href: buildUrlWith({ image: image.name }), withMap: maps }))),
      links);
  }

  function renderOverview() {
    const getUniqueClasses = (key) => [...new Set(images.map((image) => image[key]))].filter((group) => group >= 0);
    /** @type {(entries: object, unit?: string) => [string, string][]} */
    const getOptions = (entries, unit = "") =>
      [["", "any"], ...Object.keys(entries).map((key) => /** @type {[string, string]} */ ([key, key.replace(/\d+/g, `$&${unit}`)]))];
    setChildren(queryElement("#controls"),
      renderSearchBox("File name", "name", renderGrid),
      getUniqueClasses("label").length > 0 && renderSelect("Label", "label", getClassOptions(study, getUniqueClasses("label")), renderGrid),
      study.hasClasses && renderSelect("Prediction", "answer", getClassOptions(study, getUniqueClasses("answer")), renderGrid),
      hasLabels && renderSelect("Outcome", "outcome", getOptions(outcomes), renderGrid),
      study.hasClasses && renderSelect("Confidence", "confidence", getOptions(confidences, "%"), renderGrid),
      groups.length > 0 && renderSelect("Finding", "group",
        [["", "any"], ...groups.map(({ key, title }) => /** @type {[string, string]} */ ([key, title]))], renderGrid),
      renderSelect("Sort by", "sort", [["", "default"], ...getOptions(comparators).slice(1)], renderGrid),
      renderCheckbox("Heat maps", "maps", renderGrid));
    renderGrid();
  }

  /** @param {ImageDetails} image */
  function renderContributors({ answer, filters, shares }) {
    const cards = filters.map((filter, rank) =>
      shares[rank] > 0 && renderFilterCard(study, resolveBranchFilter(study.heatmapLayers[0], filter), formatPercent(shares[rank])));
    return study.targets > 0 && filters.length > 0 && renderSection(`Why ${study.names[answer]}?`,
      cards.some(Boolean) ? "The filters with the largest fractions of the positive attribution, and their top patches." : "No filter has a positive attribution.",
      h("div.row.steps", {}, cards));
  }

  async function renderItem(name) {
    const { index } = /** @type {ImageRow} */ (byName.get(name));
    const image = await loadImageDetails(study, index);
    const photo = study.photos.findIndex((candidate) => candidate.image === index);
    const renderFigure = (picture, caption) => h("figure", {}, picture, h("figcaption", {}, caption));
    const findings = groups.filter((group) => group.key !== "explained" && group.images.includes(index));
    const neighbours = image.alike.flatMap((other) => byIndex.get(other) ?? []);
    const renderTarget = (target) => (study.hasClasses ? renderClassLink(study, target) : study.names[target]);
    return [
      h("p", {}, renderPredictionSentence(study, image)),
      findings.map(({ key, title }) => h("p.notice.warning", {}, "Among the findings: ", renderImagesLink(study, title, { group: key }))),
      image.picture < 0 ? h("p.notice", {}, "To keep the site small, this image has no thumbnail.") : [
        h("div.row.large", {},
          renderFigure(renderImage(study, image), "The network's input"),
          renderFigure(renderOverlay(study, image, 0, 256), study.targets ? `For the prediction, ${study.names[image.answer]}` : "Mean activation"),
          isMisclassified(study, image) && renderFigure(renderOverlay(study, image, 1, 256), `For the label, ${study.names[image.label]}`)),
        h("p.hint", {}, `${study.methods[study.method].label} at ${study.heatmapLayers[0].name}. The contour marks half of the maximum`,
          isMisclassified(study, image) && ", and both maps share one scale", "."),
      ],
      study.targets > 1 && h("ol.bars", {}, image.targets.map((target, rank) =>
        renderBar({ label: renderTarget(target), share: study.hasClasses ? image.scores[rank] : 0, figure: formatScore(study, image.scores[rank]) }))),
      photo < 0 ? renderContributors(image) : renderSection("Every method and layer", "", renderPhotoExplorer(study, photo, await loadData(`photo-${photo}`))),
      await renderConceptMap(study, image),
      neighbours.length > 0 && renderSection("Nearest neighbours", "By the cosine similarity of their pooled features.",
        h("div.row", {}, neighbours.map((other) => renderImageCard(study, other)))),
      photo < 0 && h("p.hint", {}, "For every method and layer, build again with this file in ", h("code", {}, "--photos"),
        ", or call ", h("code", {}, "convatlas.analyse(...).heatmap(...)"), "."),
    ];
  }

  return startRouter({
    overviewLabel: "All images",
    pageSize: IMAGES_PER_PAGE,
    renderOverview,
    kinds: {
      image: {
        hasItem: (name) => byName.has(name),
        listItems: () => getSortedImages().map((image) => image.name),
        getTitle: (name) => name,
        renderItem,
      },
    },
  });
};
