//! Which layers have a sliding window, and which are recurrent.

use anyhow::Result;
use tidepool_config::input_error;

use super::file::ConfigFile;

pub(super) const FULL: &str = "full_attention";
const RECURRENT: &str = "linear_attention";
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
        let layer_types = self.layer_types(num_layers, |index| if usually_slides(index) { SLIDING } else { FULL })?;
        let window_of = |layer_type| match (layer_type, window) {
            (FULL, _) => Ok(None),
            (SLIDING, Some(window)) => Ok(Some(window)),
            (SLIDING, None) => Err(input_error!(
                "config.json has sliding-window layers, but no window that this type of model would use; \
                 check `layer_types`, `sliding_window` and `use_sliding_window`"
            )),
            (other, _) => Err(input_error!("config.json: layers of the type {other:?} are not supported")),
        };
        layer_types.iter().map(String::as_str).map(window_of).collect()
    }

    /// Whether each of `num_layers` is recurrent. Unless `layer_types` says, all are but the last of every
    /// `full_attention_interval`.
    pub fn recurrent_layers(&mut self, num_layers: usize) -> Result<Vec<bool>> {
        let interval = if self.lists_layer_types(num_layers)? {
            1
        } else {
            self.size("full_attention_interval", 1 << 12)? as usize
        };
        let usual = |index: usize| if (index + 1).is_multiple_of(interval) { FULL } else { RECURRENT };
        let is_recurrent = |layer_type| match layer_type {
            FULL => Ok(false),
            RECURRENT => Ok(true),
            other => Err(input_error!("config.json: layers of the type {other:?} are not supported")),
        };
        self.layer_types(num_layers, usual)?.iter().map(String::as_str).map(is_recurrent).collect()
    }

    /// The type of each of `num_layers`. For any that `layer_types` does not list, `usual` gives it.
    fn layer_types(&mut self, num_layers: usize, usual: impl Fn(usize) -> &'static str) -> Result<Vec<String>> {
        let listed = self.optional::<Vec<String>>("layer_types")?;
        let type_of = |index: usize| listed.as_ref().and_then(|types| types.get(index).cloned());
        let layer_types =
            Vec::from_iter((0..num_layers).map(|index| type_of(index).unwrap_or_else(|| usual(index).into())));
        // An override may have changed the number of layers, and transformers refuses a list of another length.
        if listed.is_some() {
            self.set("layer_types", layer_types.clone());
        }
        Ok(layer_types)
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
