//! Remembers which experts the token in each page of the KV cache went through.
//!
//! A sequence that finds its prefix in the cache never computes those tokens, so it takes their routes from here.

use tidepool_algorithm::{RouteShape, Routes};

#[derive(Debug)]
pub(crate) struct PageRoutes {
    shape: RouteShape,
    /// By page. It grows as pages are first used.
    experts: Vec<u8>,
}

impl PageRoutes {
    pub fn new(shape: RouteShape) -> Self {
        Self { shape, experts: Vec::new() }
    }

    /// Gives each of `pages` in turn the next of `routes`.
    pub fn store(&mut self, pages: impl Iterator<Item = u32>, routes: &[u8]) {
        let width = self.shape.bytes_per_token();
        for (page, route) in pages.zip(routes.chunks(width)) {
            let start = page as usize * width;
            if self.experts.len() < start + width {
                self.experts.resize(start + width, 0);
            }
            self.experts[start..][..width].copy_from_slice(route);
        }
    }

    /// Takes the routes of `num_tokens` from the front of `routes`.
    pub fn split_off<'a>(&self, routes: &mut &'a [u8], num_tokens: usize) -> &'a [u8] {
        routes.split_off(..num_tokens * self.shape.bytes_per_token()).expect("each token of a pass has a route")
    }

    /// Extends the routes that are `known` of a sequence with those of the rest of its `pages`.
    ///
    /// Those of its last tokens are `computed`. Another sequence may have computed the same pages for a state of its own.
    pub fn extend(&self, known: &mut Vec<u8>, pages: &[u32], computed: &[u8]) {
        let width = self.shape.bytes_per_token();
        let num_earlier = pages.len() - computed.len() / width;
        for &page in pages[..num_earlier].iter().skip(known.len() / width) {
            known.extend(&self.experts[page as usize * width..][..width]);
        }
        known.extend_from_slice(&computed[known.len() - num_earlier * width..]);
    }

    /// The routes of a sequence of `tokens` that has ended. Its last token was never computed.
    pub fn finish(&self, known: &[u8], tokens: &[u32]) -> Routes {
        Routes::new(self.shape, known).of_ids(&tokens[..tokens.len() - 1])
    }
}
