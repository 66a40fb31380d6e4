//! Headless Chromium, controlled through chromedriver with the WebDriver protocol.

use std::{
    env,
    fs::{self, File},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::Duration,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use counterfoil_tests::{
    process::{ReplicaProcess, Signal},
    wait_for, wait_until,
};
use reqwest::blocking::Client;
use rustix::process::{Pid, geteuid, kill_process_group};
use serde_json::{Value, json};
use tempfile::TempDir;

// WebDriver's code points for special keys.
const TAB: &str = "\u{e004}";
pub const ENTER: &str = "\u{e007}";
pub const END: &str = "\u{e010}";

// Viewport widths, in CSS pixels.
pub const PHONE_WIDTH: u32 = 375;
pub const DESKTOP_WIDTH: u32 = 1280;

/// The JSON key under which WebDriver returns an element's id.
const ELEMENT_ID_KEY: &str = "element-6066-11e4-a52e-4f735466cecf";
const COMMAND_TIMEOUT: Duration = Duration::from_secs(180);
const MAX_TAB_PRESSES: usize = 60;
const CHROMIUM_FLAGS: &[&str] = &[
    "--headless",
    "--hide-scrollbars",
    "--disable-gpu",
    "--disable-quic",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--window-size=1280,900",
];

/// A browser session with a temporary profile. Dropping it kills chromedriver and Chromium.
pub struct Browser {
    driver_process: Child,
    http_client: Client,
    /// The base URL of WebDriver commands.
    session_url: String,
    temp_directory: TempDir,
}

impl Browser {
    pub fn start() -> Self {
        let temp_directory = tempfile::tempdir().unwrap();
        let log_path = temp_directory.path().join("driver.log");
        let http_client = Client::builder().no_proxy().tls_certs_only([]).timeout(COMMAND_TIMEOUT).build().unwrap();
        let mut command = Command::new("chromedriver");
        command.arg("--port=0").env("TMPDIR", temp_directory.path()).process_group(0);
        command.stdout(File::create(&log_path).unwrap()).stderr(Stdio::null());
        let driver_process = command.spawn().expect("cannot start chromedriver, which scripts/test installs");
        // Constructed before the session exists, so that a panic below kills chromedriver.
        let mut browser = Self { driver_process, http_client, session_url: String::new(), temp_directory };

        let port = wait_for("chromedriver to log its port", || read_driver_port(&log_path));
        browser.session_url = format!("http://127.0.0.1:{port}/session");
        let session = browser.send_command("", json!({"capabilities": {"alwaysMatch": browser.build_capabilities()}}));
        browser.session_url = format!("{}/{}", browser.session_url, session["sessionId"].as_str().unwrap());
        browser
    }

    /// Starts a browser, and signs in to `replica` with its admin token.
    pub fn start_signed_in(replica: &ReplicaProcess) -> Self {
        let browser = Self::start();
        browser.open_url(&replica.url);
        browser.sign_in(&replica.token);
        browser
    }

    pub fn sign_in(&self, token: &str) {
        self.fill_input("#token", &format!("{token}{ENTER}"));
        self.wait_for_element("nav");
        self.wait_until_idle();
    }

    fn build_capabilities(&self) -> Value {
        let mut flags = CHROMIUM_FLAGS.to_vec();
        // Chromium's sandbox does not start as root.
        if geteuid().is_root() {
            flags.push("--no-sandbox");
        }
        let options = json!({"args": flags, "prefs": {"download.default_directory": self.download_directory()}});
        json!({"goog:chromeOptions": options, "goog:loggingPrefs": {"browser": "ALL"}})
    }

    /// Sends a WebDriver command, and returns the `value` field of its success or error response.
    fn try_send_command(&self, path: &str, body: Value) -> Result<Value, Value> {
        let request = self.http_client.post(format!("{}{path}", self.session_url)).json(&body);
        let response = request.send().expect("chromedriver did not respond");
        let is_success = response.status().is_success();
        let value = response.json::<Value>().unwrap()["value"].take();
        if is_success { Ok(value) } else { Err(value) }
    }

    #[track_caller]
    fn send_command(&self, path: &str, body: Value) -> Value {
        self.try_send_command(path, body)
            .unwrap_or_else(|error| panic!("WebDriver command {path:?} failed: {}", error["message"]))
    }

    fn send_devtools_command(&self, command: &str, parameters: Value) -> Value {
        self.send_command("/goog/cdp/execute", json!({"cmd": command, "params": parameters}))
    }

    /// Evaluates a JavaScript expression in the page, and returns its value.
    #[track_caller]
    pub fn evaluate_script(&self, expression: &str) -> Value {
        self.send_command("/execute/sync", json!({"script": format!("return {expression}"), "args": []}))
    }

    pub fn open_url(&self, url: &str) {
        self.send_command("/url", json!({"url": url}));
    }

    /// Sets the URL's fragment, such as `#/cases`, and reloads the page.
    pub fn load_route(&self, fragment: &str) {
        self.evaluate_script(&format!("history.pushState(null, '', {})", json!(fragment)));
        self.reload_page();
    }

    pub fn reload_page(&self) {
        self.send_command("/refresh", json!({}));
        self.wait_until_idle();
    }

    pub fn navigate_back(&self) {
        self.send_command("/back", json!({}));
    }

    /// Waits until the page is rendered and no element has `aria-busy`.
    pub fn wait_until_idle(&self) {
        self.wait_for_element("body:has(main):not(:has([aria-busy]))");
    }

    /// Waits for an element that matches `selector`, and returns its WebDriver id.
    #[track_caller]
    pub fn wait_for_element(&self, selector: &str) -> String {
        let locator = json!({"using": "css selector", "value": selector});
        let element = wait_for(selector, || self.try_send_command("/element", locator.clone()).ok());
        element[ELEMENT_ID_KEY].as_str().unwrap().into()
    }

    #[track_caller]
    pub fn click_element(&self, selector: &str) {
        let element_id = self.wait_for_element(selector);
        self.send_command(&format!("/element/{element_id}/click"), json!({}));
    }

    /// Clears the input that matches `selector`, and types `text` into it.
    #[track_caller]
    pub fn fill_input(&self, selector: &str, text: &str) {
        let element_id = self.wait_for_element(selector);
        self.send_command(&format!("/element/{element_id}/clear"), json!({}));
        self.send_command(&format!("/element/{element_id}/value"), json!({"text": text}));
    }

    /// Sends each character of `keys` to the focused element.
    pub fn press_keys(&self, keys: &str) {
        let mut actions = Vec::new();
        for key in keys.chars() {
            actions.push(json!({"type": "keyDown", "value": key}));
            actions.push(json!({"type": "keyUp", "value": key}));
        }
        self.send_command("/actions", json!({"actions": [{"type": "key", "id": "keyboard", "actions": actions}]}));
    }

    pub fn has_focus(&self, selector: &str) -> bool {
        self.evaluate_script(&format!("document.activeElement.matches({})", json!(selector))) == true
    }

    /// Presses Tab until the focused element matches `selector`, and asserts that it has a focus outline.
    #[track_caller]
    pub fn tab_to_element(&self, selector: &str) {
        self.wait_for_element(selector);
        self.wait_until_idle();
        for _ in 0..MAX_TAB_PRESSES {
            self.press_keys(TAB);
            if self.has_focus(selector) {
                assert_eq!(self.evaluate_script("getComputedStyle(document.activeElement).outlineStyle"), "solid");
                return;
            }
        }
        panic!("{selector} has no focus after {MAX_TAB_PRESSES} Tab presses");
    }

    /// Returns the text of every element that matches `selector`, without waiting.
    pub fn get_texts(&self, selector: &str) -> Vec<String> {
        let script =
            format!("[...document.querySelectorAll({})].map((element) => element.textContent)", json!(selector));
        serde_json::from_value(self.evaluate_script(&script)).unwrap()
    }

    /// Waits for an element that matches `selector` and contains `expected_text`.
    #[track_caller]
    pub fn wait_for_text(&self, selector: &str, expected_text: &str) {
        wait_until(&format!("{expected_text:?} in {selector}"), || {
            self.get_texts(selector).iter().any(|text| text.contains(expected_text))
        });
    }

    /// Returns the number of CSS pixels by which the page is wider than the viewport.
    pub fn measure_horizontal_overflow(&self) -> i64 {
        let script = "document.documentElement.scrollWidth - document.documentElement.clientWidth";
        self.evaluate_script(script).as_i64().unwrap()
    }

    fn download_directory(&self) -> PathBuf {
        self.temp_directory.path().join("downloads")
    }

    /// Waits for a completed download whose file name ends with `suffix`, and returns its path.
    #[track_caller]
    pub fn wait_for_download(&self, suffix: &str) -> PathBuf {
        let is_nonempty = |path: &Path| path.metadata().is_ok_and(|metadata| metadata.len() > 0);
        wait_for(&format!("a download named *{suffix}"), || {
            let mut paths = fs::read_dir(self.download_directory()).ok()?.flatten().map(|entry| entry.path());
            paths.find(|path| path.to_string_lossy().ends_with(suffix) && is_nonempty(path))
        })
    }

    /// Sets the viewport's width and `prefers-color-scheme`, which is `light` or `dark`.
    pub fn emulate_display(&self, width: u32, color_scheme: &str) {
        let metrics = json!({"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": false});
        self.send_devtools_command("Emulation.setDeviceMetricsOverride", metrics);
        let features = json!([{"name": "prefers-color-scheme", "value": color_scheme}]);
        self.send_devtools_command("Emulation.setEmulatedMedia", json!({"features": features}));
    }

    /// Saves `{name}.png` in the directory `COUNTERFOIL_SCREENSHOTS`. Does nothing if that variable is unset.
    pub fn save_screenshot(&self, name: &str) {
        let Some(output_directory) = env::var_os("COUNTERFOIL_SCREENSHOTS").map(PathBuf::from) else { return };
        let screenshot = self.send_devtools_command("Page.captureScreenshot", json!({"captureBeyondViewport": true}));
        let png = BASE64_STANDARD.decode(screenshot["data"].as_str().unwrap()).unwrap();
        fs::create_dir_all(&output_directory).unwrap();
        fs::write(output_directory.join(format!("{name}.png")), png).unwrap();
    }

    /// Returns the CSP violations and uncaught exceptions since the last call. Network errors are excluded.
    pub fn take_errors(&self) -> Vec<String> {
        let log = self.send_command("/se/log", json!({"type": "browser"}));
        let is_error = |entry: &&Value| entry["level"] == "SEVERE" && entry["source"] != "network";
        log.as_array().unwrap().iter().filter(is_error).map(|entry| entry["message"].to_string()).collect()
    }

    #[track_caller]
    pub fn assert_no_errors(&self) {
        let errors = self.take_errors();
        assert!(errors.is_empty(), "the browser logged errors: {errors:#?}");
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = self.http_client.delete(&self.session_url).send();
        // The process group is chromedriver's own, and includes Chromium even if no session was created.
        let _ = kill_process_group(Pid::from_child(&self.driver_process), Signal::KILL);
        let _ = self.driver_process.wait();
    }
}

/// Returns the port in chromedriver's startup message, or `None` if it has not logged that message yet.
fn read_driver_port(log_path: &Path) -> Option<u16> {
    let log = fs::read_to_string(log_path).ok()?;
    let (_, rest) = log.split_once("successfully on port ")?;
    let (port, _) = rest.split_once('.')?;
    port.parse().ok()
}
