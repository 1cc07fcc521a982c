// The class table, and the view of one class: its filters, confusions and misclassified images.
const CLASSES_PER_PAGE = 50;

/** @type {(study: Study, groups: number[]) => [unknown, string][]} */
const getClassOptions = (study, groups) => [["", "any"],
  ...groups.map((group) => /** @type {[number, string]} */ ([group, study.names[group]]))
    .sort((a, b) => a[1].localeCompare(b[1], "en", { numeric: true }))];

/** @type {(study: Study, group: number) => HTMLElement} */
const renderClassLink = (study, group) => h("a", { href: buildUrl({ class: group }, "classes.html") }, study.names[group]);

views.classes = async (study) => {
  /** @type {Classes} */
  const data = await loadData("classes");
  const confusions = getRows(data.confusions);
  const topConfusions = new Map(confusions.toReversed().map((pair) => [pair.label, pair]));
  const hasLabels = data.classes.judged.some(Boolean);
  const classes = getRows(data.classes).map((row) => ({
    ...row,
    name: study.names[row.group],
    precision: row.hits / row.judged,
    recall: isScored(study, { label: row.group }) ? row.hits / row.images : Number.NaN,
    confusion: topConfusions.get(row.group),
  }));
  const byGroup = new Map(classes.map((row) => [String(row.group), row]));
  const renderCount = (count, params) => (count ? renderImagesLink(study, count.toLocaleString("en"), params) : "0");
  const formatRate = (value) => (Number.isNaN(value) ? "–" : formatPercent(value));
  /** @param {Confusion} pair */
  const renderPairCount = ({ label, answer, count }) => renderCount(count, { label, answer });

  // The keys are the values of the URL's `sort` parameter, and the default titles.
  /** @type {Record<string, {title?: string, key: (row: typeof classes[0]) => any, cell: (row: typeof classes[0]) => Child}>} */
  const columns = {
    Class: {
      key: (row) => row.name.toLowerCase(),
      cell: (row) => h("a", { href: buildUrlWith({ class: row.group }), "data-item": `class ${row.group}` }, row.name),
    },
    Images: { key: (row) => row.images, cell: (row) => renderCount(row.images, { label: row.group }) },
    ...(study.hasClasses && {
      Answers: { title: "Predictions", key: (row) => row.answers, cell: (row) => renderCount(row.answers, { answer: row.group }) },
    }),
    ...(hasLabels && {
      Precision: { key: (row) => row.precision, cell: (row) => formatRate(row.precision) },
      Recall: { key: (row) => row.recall, cell: (row) => formatRate(row.recall) },
      "Most taken for": {
        title: "Most confused with",
        key: (row) => row.confusion?.count ?? 0,
        cell: ({ confusion }) => confusion && [renderClassLink(study, confusion.answer), " (", renderPairCount(confusion), ")"],
      },
    }),
  };
  const getSort = () => {
    const { sort = hasLabels ? "Recall" : "Class", down } = getUrlState();
    return { sort: sort in columns ? sort : "Class", down };
  };

  function getSortedRows() {
    const { sort, down } = getSort();
    const [{ key }, matches] = [columns[sort], createMatcher(getUrlState().name)];
    const isMissing = (row) => Number(Number.isNaN(key(row)));
    return classes.filter((row) => matches(row.name))
      .sort((a, b) => isMissing(a) - isMissing(b) || compareValues(key(a), key(b)) * (down ? -1 : 1));
  }

  function renderHeader(column) {
    const { sort, down } = getSort();
    const direction = down ? "descending" : "ascending";
    return h("th", { scope: "col", "aria-sort": column === sort ? direction : undefined },
      h("a", { href: buildUrlWith({ sort: column, down: column === sort && !down ? "on" : "", page: "" }) },
        columns[column].title ?? column));
  }

  /** @type {(pairs: Confusion[], limit: number, label: (pair: Confusion) => Child) => Child} */
  const renderPairBars = (pairs, limit, label) => renderExpandableList("ol.bars", pairs, limit, (pair) =>
    renderBar({ label: label(pair), share: pair.count / pairs[0].count, figure: renderPairCount(pair) }));

  function renderTable() {
    const rows = getSortedRows();
    const { visible, links } = paginate(rows, CLASSES_PER_PAGE);
    setChildren(queryElement("#results"),
      h("p.caption", { role: "status" }, `${formatCount(rows.length, "class", "classes")}. A heading sorts the table.`),
      h("div.scroll", { tabindex: 0, role: "group", "aria-label": "Classes" }, h("table.data", {},
        h("tr", {}, Object.keys(columns).map(renderHeader)),
        visible.map((row) => h("tr", {}, Object.values(columns).map(({ cell }) => h("td", {}, cell(row))))))),
      links,
      confusions.length > 0 && [h("h2", {}, "Confused pairs"), renderPairBars(confusions, 8, ({ label, answer }) =>
        [renderClassLink(study, label), " is misclassified as ", renderClassLink(study, answer)])]);
  }

  async function renderItem(name) {
    const { group, images, answers, hits, recall } = /** @type {typeof classes[0]} */ (byGroup.get(name));
    const rowIndex = data.filled.indexOf(group);
    const allImagesLink = renderImagesLink(study, formatCount(images, "image"), { label: group });
    const renderConfusions = (title, hint, confused, side) =>
      confused.length > 0 && renderSection(title, hint, renderPairBars(confused, 5, (pair) => renderClassLink(study, pair[side])));
    const errors = study.imageSheets ? (await loadImageRows()).filter((image) => image.label === group && isMisclassified(study, image)) : [];
    return [
      h("p", {},
        !images && "No image has this label. ",
        images > 0 && (Number.isNaN(recall)
          ? [allImagesLink, ", not scored: no class of the model matches. "]
          : ["The network classifies ", renderCount(hits, { label: group, outcome: "right" }), " of its ", allImagesLink, ` correctly (${formatPercent(recall)}). `]),
        answers > 0 && ["It predicts this class for ", renderImagesLink(study, formatCount(answers, "image"), { answer: group }), "."]),
      images > 0 && images < 10 && h("p.notice", {}, "With so few images, these filters may reflect the images more than the class."),
      answers > 0 && data.reliance.length > 0 && renderSection("Concepts that it relies on",
        "By their fraction of the attribution in the heat maps of the images predicted as this class.",
        data.reliance.map(({ layer, answers: predictedClasses, concepts, shares }) => h("div.row", {}, shares[predictedClasses.indexOf(group)].map((fraction, rank) =>
          fraction > 0 && renderFilterCard(study, { layer, filter: concepts[predictedClasses.indexOf(group)][rank] }, formatPercent(fraction)))))),
      rowIndex >= 0 && data.filled.length > 1 && renderSection("Most selective filters",
        "By how many standard deviations the filter's maximum activation in this class exceeds that in all images.",
        data.selective.map(({ layer, filters, scores }) => h("div.row", {}, filters[rowIndex].map((filter, rank) =>
          scores[rowIndex][rank] > 0 && renderFilterCard(study, { layer, filter }, `+${scores[rowIndex][rank].toFixed(2)} σ`))))),
      h("div.columns", {},
        renderConfusions("False negatives", "The predictions for this class's misclassified images.",
          confusions.filter((pair) => pair.label === group), "answer"),
        renderConfusions("False positives", "The labels of other images that are predicted as this class.",
          confusions.filter((pair) => pair.answer === group), "label")),
      errors.length > 0 && renderSection("Most confident errors",
        [errors.length > 12 && "The first 12 of ", renderImagesLink(study, formatCount(errors.length, "error"), { label: group, outcome: "wrong" }), "."],
        h("div.row", {}, errors.sort((a, b) => b.score - a.score).slice(0, 12).map((image) => renderImageCard(study, image)))),
    ];
  }

  return startRouter({
    overviewLabel: "All classes",
    pageSize: CLASSES_PER_PAGE,
    renderOverview: () => {
      setChildren(queryElement("#controls"), classes.length > 10 && renderSearchBox("Name", "name", renderTable));
      renderTable();
    },
    kinds: {
      class: {
        hasItem: (name) => byGroup.has(name),
        listItems: () => getSortedRows().map((row) => String(row.group)),
        getTitle: (name) => study.names[Number(name)],
        renderItem,
      },
    },
  });
};
