// A view's whole state is in its URL, because file:// pages get no back/forward cache.
// The filter index is in the fragment, which matches the anchors of the no-JavaScript page.

/** @returns {State} */
function getUrlState() {
  const filter = location.hash.match(/^#filter-(\d+)$/)?.[1];
  return { ...Object.fromEntries(new URLSearchParams(location.search)), ...(filter && { filter }) };
}

/** Omits parameters that are undefined, null or "". @param {Record<string, unknown>} params */
function buildUrl({ filter, ...rest }, page = location.pathname.split("/").pop()) {
  const isSet = (value) => ![undefined, null, ""].includes(value);
  const query = Object.entries(rest).filter(([, value]) => isSet(value))
    .map(([key, value]) => `${key}=${encodeURIComponent(String(value)).replaceAll("%2F", "/")}`).join("&");
  return `${page}${query && `?${query}`}${isSet(filter) ? `#filter-${filter}` : ""}`;
}

const buildUrlWith = (changes) => buildUrl({ ...getUrlState(), ...changes });
const updateUrlState = (changes) => history.replaceState(history.state, "", buildUrlWith(changes));

/** @type {(study: Study, text: Child, params: Record<string, unknown>) => Child} */
const renderImagesLink = (study, text, params) =>
  (study.imageSheets ? h("a", { href: buildUrl(params, "images.html") }, text) : text);

/** A select bound to the URL parameter `key`. The first option is the default. @type {(label: string, key: string, options: [unknown, string][], redraw: () => unknown) => HTMLElement} */
function renderSelect(label, key, options, redraw) {
  const value = getUrlState()[key];
  const onchange = () => {
    updateUrlState({ [key]: select.value, page: "" });
    redraw();
  };
  const select = h("select", { name: key, onchange }, options.map(([name, text]) => h("option", { value: name }, text)));
  if (value !== undefined && !options.some(([name]) => String(name) === value)) {
    select.append(h("option", { value }, `${value} (not available)`));
  }
  if (value !== undefined) select.value = value;
  return h("label", {}, h("span", {}, label), select);
}

function renderSearchBox(label, key, redraw) {
  const oninput = ({ target }) => {
    updateUrlState({ [key]: target.value, page: "" });
    redraw();
  };
  return h("label", {}, h("span", {}, label), h("input", { type: "search", name: key, value: getUrlState()[key], oninput }));
}

function renderCheckbox(label, key, redraw) {
  const onchange = ({ target }) => {
    updateUrlState({ [key]: target.checked ? "on" : "" });
    redraw();
  };
  return h("label.tick", {}, h("input", { type: "checkbox", name: key, checked: getUrlState()[key], onchange }), label);
}

/** Returns a predicate: whether a text contains every word of `query`, ignoring case. */
function createMatcher(query = "") {
  const normalize = (text) => text.normalize("NFC").toLowerCase().replaceAll("\\", "/");
  const terms = normalize(query).split(/\s+/).filter(Boolean);
  return (text) => terms.every((word) => normalize(text).includes(word));
}

/** The slice of `items` for the URL's `page` parameter, and the pagination links. @type {<Item>(items: Item[], pageSize: number) => {visible: Item[], links: Child}} */
function paginate(items, pageSize) {
  const pageCount = Math.ceil(items.length / pageSize);
  const page = Math.min(Math.max(Number(getUrlState().page) || 1, 1), pageCount);
  const renderPageLink = (number, text) =>
    number !== page && number >= 1 && number <= pageCount && h("a", { href: buildUrlWith({ page: number }) }, text);
  return {
    visible: items.slice((page - 1) * pageSize, page * pageSize),
    links: pageCount > 1 && h("nav.pages", { "aria-label": "Pages" }, renderPageLink(1, "First"), renderPageLink(page - 1, "← Previous"),
      h("span", {}, `Page ${page} of ${pageCount.toLocaleString("en")}`), renderPageLink(page + 1, "Next →"), renderPageLink(pageCount, "Last")),
  };
}

/** Renders the overview, or the item that the URL selects with previous and next links. @param {Route} config */
function startRouter({ kinds, overviewLabel, renderOverview, pageSize }) {
  const [view, overview] = [queryElement("#view"), queryElement("#overview")];
  const pageTitle = document.title;
  const noSelection = Object.fromEntries(Object.keys(kinds).map((kind) => [kind, ""]));
  let urlsByKey = {};
  let lastItem = "";

  async function showOverview(notFoundMessage) {
    const isUnknownHash = location.hash && !document.getElementById(decodeURIComponent(location.hash.slice(1)));
    const warning = notFoundMessage ?? (isUnknownHash && `This page has nothing at ${location.hash}.`);
    setChildren(view, warning && h("p.notice.warning", {}, `${warning} The link may be from another build.`)).hidden = !warning;
    await renderOverview();
    overview.classList.add("shown");
    document.title = pageTitle;
    urlsByKey = {};
    const lastLink = /** @type {HTMLElement | undefined} */ (
      [...overview.querySelectorAll("a")].find((link) => lastItem && link.dataset.item === lastItem));
    lastLink?.focus({ preventScroll: true });
    return () => (lastLink ? lastLink.scrollIntoView({ block: "center" }) : isUnknownHash || location.hash || scrollTo(0, 0));
  }

  async function showItem(kind, name) {
    const { hasItem, listItems, getTitle, renderItem } = kinds[kind];
    if (!hasItem(name)) return showOverview(`There is no ${kind} "${name}" here.`);
    const requestedUrl = location.href;
    const content = await renderItem(name).catch((error) => renderError(error, showCurrentUrl));
    const names = await listItems();
    if (location.href !== requestedUrl) return () => {};
    const index = names.indexOf(name);
    const getItemUrl = (other) => index >= 0 && other !== undefined && buildUrlWith({ ...noSelection, [kind]: other, ...CLEARED_PARAMS });
    const page = pageSize && index >= pageSize ? Math.floor(index / pageSize) + 1 : "";
    urlsByKey = {
      ArrowLeft: getItemUrl(names[index - 1]),
      ArrowRight: getItemUrl(names[index + 1]),
      Escape: buildUrlWith({ ...noSelection, ...CLEARED_PARAMS, page }),
    };
    const heading = h("h2", { tabindex: -1 }, getTitle(name));
    const renderNavLink = (key, text) => urlsByKey[key] && h("a", { href: urlsByKey[key] }, text);
    setChildren(view, h("div.steps-bar", {}, heading,
      h("span", {}, renderNavLink("ArrowLeft", "← Previous"), renderNavLink("Escape", overviewLabel), renderNavLink("ArrowRight", "Next →"))), content);
    view.hidden = false;
    overview.classList.remove("shown");
    document.title = `${getTitle(name)} - ${pageTitle}`;
    lastItem = `${kind} ${name}`;
    heading.focus({ preventScroll: true });
    return () => scrollTo(0, 0);
  }

  async function showCurrentUrl() {
    const kind = Object.keys(kinds).find((key) => getUrlState()[key] !== undefined);
    const applyScroll = await (kind ? showItem(kind, getUrlState()[kind]) : showOverview());
    if (history.state?.top === undefined) applyScroll();
    else scrollTo(0, history.state.top);
  }

  const saveScroll = () => history.replaceState({ top: scrollY }, "");

  function navigate(href) {
    saveScroll();
    // Carry over the controls that changed after the link was rendered.
    const next = new URL(href, location.href);
    const isNavLink = Object.values(urlsByKey).includes(href);
    for (const key of isNavLink ? PERSISTENT_PARAMS : []) {
      if (getUrlState()[key] === undefined) next.searchParams.delete(key);
      else next.searchParams.set(key, String(getUrlState()[key]));
    }
    history.pushState(null, "", next);
    showCurrentUrl();
  }

  const hasNoModifier = (event) => !(event.altKey || event.ctrlKey || event.metaKey || event.shiftKey);
  queryElement("article").addEventListener("click", (event) => {
    const link = /** @type {Element} */ (event.target).closest("a");
    saveScroll();
    if (link?.pathname !== location.pathname || link.protocol !== location.protocol || !hasNoModifier(event)) return;
    if (link.hash && document.getElementById(link.hash.slice(1))) return;
    event.preventDefault();
    navigate(link.getAttribute("href"));
  });
  document.addEventListener("keydown", (event) => {
    const keyConsumer = /** @type {Element} */ (event.target).closest("input, select, .scroll, [data-arrows]");
    if (hasNoModifier(event) && urlsByKey[event.key] && (!keyConsumer || (event.key === "Escape" && view.contains(keyConsumer)))) {
      navigate(urlsByKey[event.key]);
    }
  });
  document.querySelector(".md-skip")?.addEventListener("click", (event) => {
    event.preventDefault(); // following the anchor would overwrite the view's URL fragment
    Object.assign(queryElement(overview.classList.contains("shown") ? "h1" : "#view h2"), { tabIndex: -1 }).focus();
  });
  history.scrollRestoration = "manual";
  window.addEventListener("pagehide", saveScroll);
  window.addEventListener("popstate", showCurrentUrl);
  return showCurrentUrl();
}

// URL parameters that persist across previous and next, so that items are comparable.
const PERSISTENT_PARAMS = ["method", "layer", "opacity", "dim", "depth"];
const CLEARED_PARAMS = { target: "", patch: "", spot: "" };
