//! `tidepool top`.

mod screen;

use std::io::{self, IsTerminal};
use std::time::Duration;

use anyhow::Result;
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use tidepool_config::input_error;

pub(crate) use self::screen::Screen;
use crate::RunFiles;

const REFRESH: Duration = Duration::from_millis(250);

/// Shows the run until the user presses q.
pub fn top(run: &RunFiles) -> Result<()> {
    if !io::stdout().is_terminal() {
        return Err(input_error!("`top` needs a terminal; `tidepool inspect` prints the same once"));
    }
    let outcome = ratatui::try_init().map_err(Into::into).and_then(|mut terminal| watch(run, &mut terminal));
    outcome.and(ratatui::try_restore().map_err(Into::into))
}

fn watch(run: &RunFiles, terminal: &mut DefaultTerminal) -> Result<()> {
    let has_colour = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    loop {
        let screen = Screen::read(run, has_colour)?;
        terminal.draw(|frame| frame.render_widget(&screen, frame.area()))?;
        // A resize is an event too, so it is drawn at once.
        if event::poll(REFRESH)?
            && let Event::Key(key) = event::read()?
        {
            let is_ctrl_c = key.code == KeyCode::Char('c') && key.modifiers.contains(KeyModifiers::CONTROL);
            if is_ctrl_c || matches!(key.code, KeyCode::Char('q') | KeyCode::Esc) {
                return Ok(());
            }
        }
    }
}
