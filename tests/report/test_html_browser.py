"""report.html in headless Chromium."""

import json
import shutil
from collections import Counter

import pytest
from browser import start_browser
from report_runs import MARKUP_NAMES, SCRIPT, add_confirmation, create_run, finalize_run
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.ui import WebDriverWait

from raysweep.report.html import write_report


@pytest.fixture(scope="module")
def browser():
    if (chrome := start_browser()) is None:
        pytest.skip("chromium and chromedriver are not both on PATH")
    with chrome:
        yield chrome


def open_report(browser, run):
    write_report(run)
    browser.get_log("performance")
    browser.get(f"file://{run.store.get_path('report.html')}")


def wait_until(browser, condition):
    WebDriverWait(browser, 20, poll_frequency=0.05).until(lambda _: condition())


def wait_until_drawn(browser, chart):
    """Scroll `chart` into the viewport, which triggers its drawing."""
    browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", chart)
    wait_until(browser, lambda: "drawn" in chart.get_attribute("class"))


def get_texts(browser, selector):
    return browser.execute_script(
        "return [...document.querySelectorAll(arguments[0])].map(element => element.textContent)", selector
    )


@pytest.fixture(scope="module")
def page(browser, tmp_path_factory):
    """The report of a confirmed run with markup in its names, with every chart drawn."""
    open_report(browser, finalize_run(add_confirmation(create_run(tmp_path_factory.mktemp("run")))))
    for chart in browser.find_elements(By.CLASS_NAME, "chart"):
        wait_until_drawn(browser, chart)
    return browser


def test_every_chart_draws_without_errors_or_requests(page):
    assert len(get_texts(page, ".chart")) == len(get_texts(page, ".chart:has(.trace, .hm, .contour)")) > 10
    assert page.get_log("browser") == []
    events = [json.loads(entry["message"])["message"] for entry in page.get_log("performance")]
    urls = [event["params"]["request"]["url"] for event in events if event["method"] == "Network.requestWillBeSent"]
    image_directory = page.current_url.replace("report.html", "report_images/")
    assert [url for url in urls if not url.startswith(("data:", "blob:", "chrome", image_directory))] == [
        page.current_url
    ]
    assert page.execute_script("return [...document.images].map(image => image.naturalWidth)") == [8, 8]


def test_markup_in_names_is_escaped(page):
    assert set(MARKUP_NAMES) <= set(get_texts(page, "#classes td")) & set(get_texts(page, "#model .xtick text"))
    for selector in ("#hyperparameters .annotation-text", "#hyperparameters .xtick text"):
        assert {SCRIPT, "<b>"} <= set(get_texts(page, selector))
    assert get_texts(page, "h1") == ["<b>"] and f"ValueError: {SCRIPT}" in get_texts(page, "#trials td")
    assert "x" not in get_texts(page, "script") and not get_texts(page, "section .main-svg a, #run a")
    chart = page.find_element(By.CLASS_NAME, "chart")
    wait_until_drawn(page, chart)
    webdriver.ActionChains(page, duration=0).move_to_element(chart.find_elements(By.CLASS_NAME, "point")[-1]).perform()
    wait_until(page, lambda: f"ValueError: {SCRIPT}" in get_texts(page, ".hovertext .line"))


def test_table_sorts_numerically_with_empty_cells_last(page):
    def sort_by_column(name):
        column_number = get_texts(page, "#trials th").index(name) + 1
        page.execute_script(
            "document.querySelector(arguments[0]).click()", f"#trials th:nth-child({column_number}) button"
        )
        return get_texts(page, f"#trials td:nth-child({column_number})")

    learning_rates = list(map(float, sort_by_column("learning_rate")))
    assert learning_rates == sorted(learning_rates) and len(learning_rates) == 26
    assert list(map(float, sort_by_column("learning_rate"))) == learning_rates[::-1]
    assert sort_by_column("accuracy")[-2:] == sort_by_column("accuracy")[-2:] == ["", ""]


def test_dragging_along_an_axis_filters_the_trials(page):
    chart = page.find_element(By.CSS_SELECTOR, "#hyperparameters .chart")
    wait_until_drawn(page, chart)
    tick = next(label for label in chart.find_elements(By.CLASS_NAME, "annotation-text") if label.text == "16")
    box = page.execute_script("return arguments[0].getBoundingClientRect()", tick)
    drag = webdriver.ActionChains(page, duration=0)
    drag.w3c_actions.pointer_action.move_to_location(box["right"], box["top"] - 20).click_and_hold()
    drag.move_by_offset(0, 25).move_by_offset(0, 25).release().perform()
    column_number = get_texts(page, "#trials th").index("batch_size") + 1
    batch_size_counts = Counter(get_texts(page, f"#trials td:nth-child({column_number})"))
    confirmation_count = 3 * ("batch_size 16" in get_texts(page, "#confirmation .winner")[0])
    wait_until(
        page,
        lambda: get_texts(page, ".filter span") == [f"{batch_size_counts['16'] - confirmation_count} of 20 trials"],
    )
    page.find_element(By.CSS_SELECTOR, ".filter button").click()
    assert get_texts(page, ".filter span") == [""] and page.get_log("browser") == []


def test_charts_of_1000_trials_and_classes_are_drawn_lazily(browser, tmp_path):
    open_report(
        browser, finalize_run(create_run(tmp_path, 1000, classes=[f"class {number}" for number in range(1000)]))
    )
    wait_until_drawn(browser, browser.find_element(By.CLASS_NAME, "chart"))
    assert len(get_texts(browser, ".chart.drawn")) < len(get_texts(browser, ".chart")) / 2
    assert len(get_texts(browser, "#trials tbody tr")) == 1000
    assert "The 30 most confused of 1,000 classes." in get_texts(browser, ".caption")
    assert browser.get_log("browser") == []


def test_page_without_its_images_shows_their_names(browser, tmp_path):
    write_report(finalize_run(create_run(tmp_path, 2)))
    shutil.rmtree(tmp_path / "report_images")
    browser.get((tmp_path / "report.html").as_uri())
    wait_until(browser, lambda: not get_texts(browser, ".gallery img"))
    assert get_texts(browser, "#model > .gallery .muted") == [f'">{SCRIPT}'] * 2
    assert not browser.find_element(By.ID, "samples").is_displayed()
    browser.get_log("browser")  # Discard the load errors, which other tests assert to be absent.
