"""Debian's Chromium, headless."""

import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.select import Select


class Browser(webdriver.Chrome):
    def __init__(self):
        program, driver = shutil.which("chromium"), shutil.which("chromedriver")
        if not (program and driver):
            pytest.skip("chromium or chromedriver is missing")
        options = webdriver.ChromeOptions()
        options.binary_location = program
        # Its sandbox does not start as root. It can resolve no name, so it reaches only loopback.
        for flag in (
            "headless",
            "no-sandbox",
            "disable-dev-shm-usage",
            "disable-gpu",
            "no-proxy-server",
        ):
            options.add_argument(f"--{flag}")
        options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
        options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
        # With a path, Selenium downloads nothing.
        super().__init__(options, webdriver.ChromeService(driver))

    def resize(self, width, height):
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)

    def by_id(self, name):
        return self.find_element(By.ID, name)

    def texts(self, selector):
        """Of the elements that show. In one call, since the page may redraw between two."""
        script = """return [...document.querySelectorAll(arguments[0])]
            .filter((one) => one.checkVisibility())
            .map((one) => one.innerText ?? one.textContent)"""
        return self.execute_script(script, selector)

    def attributes(self, selector, name):
        script = """return [...document.querySelectorAll(arguments[0])]
            .map((one) => one.getAttribute(arguments[1]))"""
        return self.execute_script(script, selector, name)

    def type(self, name, text):
        self.by_id(name).send_keys(Keys.CONTROL, "a", Keys.NULL, text)

    def choose(self, name, option):
        Select(self.by_id(name)).select_by_visible_text(option)
