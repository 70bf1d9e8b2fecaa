//! The attribute with which a scenario declares where it runs.

use proc_macro::TokenStream;
use proc_macro2::{TokenStream as Tokens, TokenTree};
use quote::quote;

/// Stands in place of `#[test]`, and enters the test in the catalog with the given properties.
///
/// The arguments are values of `Property` in `scenarios/catalog.rs`, which explains them. They are
/// compiled as such, so one that is misspelt is an error.
#[proc_macro_attribute]
pub fn scenario(properties: TokenStream, function: TokenStream) -> TokenStream {
    let properties = Tokens::from(properties);
    let function = Tokens::from(function);
    let Some(name) = function.clone().into_iter().skip_while(|token| !is(token, "fn")).nth(1)
    else {
        return quote!(compile_error!("#[scenario] belongs on a function");).into();
    };
    let is_guest_only = properties.clone().into_iter().any(|token| is(&token, "GuestOnly"));
    let ignore = is_guest_only.then(|| quote!(#[ignore = "needs a guest: cargo xtask vm"]));
    quote! {
        #[test]
        #ignore
        #function

        inventory::submit! {
            crate::catalog::Declaration {
                path: concat!(module_path!(), "::", stringify!(#name)),
                properties: {
                    use crate::catalog::prelude::*;
                    &[#properties]
                },
            }
        }
    }
    .into()
}

fn is(token: &TokenTree, word: &str) -> bool {
    matches!(token, TokenTree::Ident(identifier) if identifier == word)
}
