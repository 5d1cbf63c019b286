//! Which layers have a sliding window.

use anyhow::Result;
use tidepool_config::input_error;

use super::file::ConfigFile;

pub(super) const FULL: &str = "full_attention";
pub(super) const SLIDING: &str = "sliding_attention";

impl ConfigFile {
    /// The length that `sliding_window` gives a window, unless it is null.
    pub fn sliding_window(&mut self) -> Result<Option<usize>> {
        match self.optional::<i64>("sliding_window")? {
            Some(_) => Ok(Some(self.size("sliding_window", 1 << 30)? as usize)),
            None => Ok(None),
        }
    }

    /// The window of each of `num_layers`: `window` for a layer that slides, and None for any other.
    ///
    /// `layer_types` says which layers slide. For any that it does not list, `usually_slides` does.
    pub fn layer_windows(
        &mut self,
        num_layers: usize,
        window: Option<usize>,
        usually_slides: impl Fn(usize) -> bool,
    ) -> Result<Vec<Option<usize>>> {
        let listed = self.optional::<Vec<String>>("layer_types")?;
        let type_of = |index: usize| match listed.as_ref().and_then(|types| types.get(index)) {
            Some(layer_type) => layer_type.as_str(),
            None if usually_slides(index) => SLIDING,
            None => FULL,
        };
        let layer_types = Vec::from_iter((0..num_layers).map(type_of));
        // An override may have changed the number of layers, and transformers refuses a list of another length.
        if listed.is_some() {
            self.set("layer_types", layer_types.clone());
        }
        let window_of = |layer_type| match (layer_type, window) {
            (FULL, _) => Ok(None),
            (SLIDING, Some(window)) => Ok(Some(window)),
            (SLIDING, None) => Err(input_error!(
                "config.json has sliding-window layers, but no window that this type of model would use; \
                 check `layer_types`, `sliding_window` and `use_sliding_window`"
            )),
            (other, _) => Err(input_error!("config.json: layers of the type {other:?} are not supported")),
        };
        layer_types.into_iter().map(window_of).collect()
    }

    /// Whether `layer_types` gives the type of each of `num_layers`. A key that would otherwise decide them then has no
    /// effect, so a family leaves it unread, and an override of it is refused.
    pub fn lists_layer_types(&mut self, num_layers: usize) -> Result<bool> {
        Ok(self.optional::<Vec<String>>("layer_types")?.is_some_and(|types| types.len() >= num_layers))
    }

    /// Fails if the file asks for a sliding window, for a family that has none.
    pub fn refuse_windows(&mut self, num_layers: usize) -> Result<()> {
        if self.flag("use_sliding_window")? {
            return Err(input_error!(
                "config.json has `use_sliding_window`, but this type of model has no sliding-window attention"
            ));
        }
        self.layer_windows(num_layers, None, |_| false).map(drop)
    }
}
