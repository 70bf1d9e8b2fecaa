//! Chooses scenarios for a guest by what they declare. `tests/scenarios/catalog.rs` explains the
//! declarations, and prints them for us.

use std::{collections::BTreeMap, path::Path, process::Command};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{
    ceph,
    job::Job,
    kernel::{KERNELS, Kernel},
};
use crate::{
    architecture::Architecture,
    shell::{self, Profile},
    test::{self, Built},
};

/// The test that prints the declarations.
const PRINTER: &str = "catalog::print";

#[derive(Default)]
pub struct Scenario {
    pub name: String,
    /// For each of its needs: the first version of Linux that meets it, and the first that no longer does.
    versions: Vec<[Vec<u32>; 2]>,
    /// The kernel and the number of CPUs of each guest in which CI runs it.
    ci: Vec<(String, u8)>,
    pub is_in_matrix: bool,
    pub is_long_run: bool,
    needs_ceph: bool,
}

impl Scenario {
    fn parse(json: &str) -> Result<Self> {
        let mut fields: Value = serde_json::from_str(json)?;
        let mut field = |name| fields.get_mut(name).map(Value::take).unwrap_or_default();
        Ok(Self {
            name: serde_json::from_value(field("name"))?,
            versions: serde_json::from_value(field("versions"))?,
            ci: serde_json::from_value(field("ci"))?,
            is_in_matrix: serde_json::from_value(field("matrix"))?,
            is_long_run: serde_json::from_value(field("long_run"))?,
            needs_ceph: field("ceph") == true,
        })
    }

    fn can_run_on(&self, kernel: Kernel) -> bool {
        let version = kernel.version();
        self.versions.iter().all(|[first, end]| (first..end).contains(&&version))
            && (!self.needs_ceph || kernel.architecture.is_native())
    }
}

/// One of the guests that CI boots.
pub struct CiGuest {
    pub kernel: Kernel,
    pub cpus: u8,
    pub scenarios: Vec<String>,
}

/// Every scenario, whether or not it declares anything.
pub struct Catalog(Vec<Scenario>);

impl Catalog {
    /// Asks the scenarios that were built for `architecture`. Those of another architecture cannot run
    /// here, so this machine's are then built and asked instead.
    pub fn of(built: &Built, architecture: Architecture) -> Result<Self> {
        if architecture.is_native() {
            return Self::read(&built.scenarios);
        }
        Self::read(&test::build_only_scenarios(Architecture::of_this_machine()?, Profile::Dev)?)
    }

    fn read(program: &Path) -> Result<Self> {
        let names = test::names(&mut Command::new(program))?;
        let printed =
            shell::output(Command::new(program).args(["--exact", PRINTER, "--show-output"]))?;
        Self::parse(names, &printed)
    }

    fn parse(names: Vec<String>, printed: &str) -> Result<Self> {
        let mut scenarios: BTreeMap<String, Scenario> = names
            .into_iter()
            .map(|name| (name.clone(), Scenario { name, ..Scenario::default() }))
            .collect();
        scenarios.remove(PRINTER).with_context(|| format!("the scenarios have no {PRINTER}"))?;
        for json in printed.lines().filter_map(|line| line.strip_prefix("declaration: ")) {
            let declared = Scenario::parse(json).with_context(|| format!("cannot read {json}"))?;
            let name = &declared.name;
            ensure!(
                KERNELS.iter().any(|kernel| declared.can_run_on(*kernel)),
                "no kernel meets all the needs of {name}, so no guest would ever run it"
            );
            let entry = scenarios.get_mut(name).with_context(|| format!("{name} is not a test"))?;
            *entry = declared;
        }
        Ok(Self(scenarios.into_values().collect()))
    }

    /// The names of the wanted scenarios that can run on `kernel`. It is an error if there are none.
    pub fn select(
        &self,
        kernel: Kernel,
        is_wanted: impl Fn(&Scenario) -> bool,
    ) -> Result<Vec<String>> {
        let wanted: Vec<&Scenario> = self.0.iter().filter(|scenario| is_wanted(scenario)).collect();
        ensure!(!wanted.is_empty(), "no scenario matches");
        let possible = wanted.into_iter().filter(|scenario| scenario.can_run_on(kernel));
        let names: Vec<String> = possible.map(|scenario| scenario.name.clone()).collect();
        ensure!(
            !names.is_empty(),
            "each scenario that matches needs another kernel than {}",
            kernel.name
        );
        Ok(names)
    }

    /// The names that contain any of `filters`, or all if there are none. Each filter must match.
    pub fn filter(&self, kernel: Kernel, filters: &[String]) -> Result<Vec<String>> {
        for filter in filters {
            self.select(kernel, |scenario| scenario.name.contains(filter))
                .with_context(|| format!("--filter {filter} selects nothing"))?;
        }
        self.select(kernel, |scenario| {
            filters.is_empty() || filters.iter().any(|filter| scenario.name.contains(filter))
        })
    }

    /// The job that runs the scenarios with these names, with the servers that they need.
    pub fn job(&self, built: &Built, names: &[String]) -> Result<Job> {
        let mut job = Job::scenarios(built, names);
        if self.0.iter().any(|scenario| scenario.needs_ceph && names.contains(&scenario.name)) {
            job.provide_ceph(&ceph::fetch()?);
        }
        Ok(job)
    }

    pub fn ci_guests(&self) -> Result<Vec<CiGuest>> {
        let mut guests = BTreeMap::new();
        for scenario in &self.0 {
            let name = &scenario.name;
            for (version, cpus) in &scenario.ci {
                let kernel = KERNELS.iter().find(|kernel| kernel.name == version);
                let kernel =
                    *kernel.with_context(|| format!("{name}: there is no kernel {version}"))?;
                ensure!(
                    scenario.can_run_on(kernel),
                    "CI is to run {name} on {version}, which lacks what it needs"
                );
                let empty = CiGuest { kernel, cpus: *cpus, scenarios: Vec::new() };
                guests.entry((version, cpus)).or_insert(empty).scenarios.push(name.clone());
            }
        }
        ensure!(!guests.is_empty(), "no scenario declares a guest of CI");
        Ok(guests.into_values().collect())
    }
}

#[cfg(test)]
mod tests {
    use anyhow::Result;
    use serde_json::{Value, json};

    use super::{Catalog, KERNELS, Kernel, PRINTER};

    /// A catalog of the scenario `plain`, which declares nothing, and of `declared`.
    fn catalog(versions: Value, ci: Value) -> Result<Catalog> {
        let declaration = json!({
            "name": "declared", "versions": versions, "ci": ci, "matrix": false, "long_run": false,
        });
        let names = [PRINTER, "declared", "plain"].map(str::to_owned);
        Catalog::parse(names.into(), &format!("running 1 test\ndeclaration: {declaration}\n"))
    }

    fn kernel(name: &str) -> Kernel {
        *KERNELS.iter().find(|kernel| kernel.name == name).unwrap()
    }

    #[test]
    fn a_guest_gets_the_scenarios_whose_needs_its_kernel_meets() {
        let catalog = catalog(json!([[[6, 1], [6, 18]]]), json!([])).unwrap();
        for (name, expected) in [
            ("5.10", &["plain"][..]),
            ("6.1", &["declared", "plain"]),
            ("6.12-arm64", &["declared", "plain"]),
            ("6.18", &["plain"]),
        ] {
            assert_eq!(catalog.filter(kernel(name), &[]).unwrap(), expected, "{name}");
        }
    }

    #[test]
    fn a_filter_that_selects_nothing_is_an_error_even_beside_one_that_does() {
        let catalog = catalog(json!([[[6, 1], [6, 18]]]), json!([])).unwrap();
        assert_eq!(catalog.filter(kernel("6.1"), &["lai".into()]).unwrap(), ["plain"]);
        assert!(catalog.filter(kernel("6.1"), &["plain".into(), "absent".into()]).is_err());
        assert!(catalog.filter(kernel("5.10"), &["declared".into()]).is_err());
    }

    #[test]
    fn needs_that_no_kernel_meets_are_an_error() {
        assert!(catalog(json!([[[0, 0], [6, 15]], [[6, 15], [99, 0]]]), json!([])).is_err());
    }

    #[test]
    fn ci_boots_the_declared_guests_and_refuses_one_that_cannot_run_its_scenario() {
        let guests = |ci| catalog(json!([[[6, 1], [6, 18]]]), ci).unwrap().ci_guests();
        let booted = guests(json!([["6.1", 1], ["6.1", 2]])).unwrap();
        assert_eq!(Vec::from_iter(booted.iter().map(|guest| guest.cpus)), [1, 2]);
        assert_eq!(booted[0].scenarios, ["declared"]);
        for ci in [json!([["5.10", 1]]), json!([["6.2", 1]]), json!([])] {
            assert!(guests(ci).is_err());
        }
    }
}
