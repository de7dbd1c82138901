/-
Moves a proof out of the process that made it, as text, and judges that text.

  proofs export NAME   beside the policy's Proof.olean: writes proof.jsonl. Nothing that it does is trusted.
  proofs judge NAME    beside proof.jsonl: prints `ready`, then a verdict. It loads no file of the policy's but that.

Both find the task's own compiled statement in statement.bin. A line of proof.jsonl is a term, which names earlier
terms by their number, or a declaration, which comes after all that it uses.
-/
import Lean.Environment
import Lean.Data.Json
open Lean

def fail (text : String) : IO α := throw (IO.userError text)

def bodyOf (info : ConstantInfo) : Option Expr := info.value? (allowOpaque := true)

/-- The constants that give this one its meaning. -/
def partsOf (info : ConstantInfo) (proofs := true) : Array Name :=
  info.type.getUsedConstants ++ match info with
    | .inductInfo type => (type.all ++ type.ctors).toArray
    | .thmInfo proved => if proofs then proved.value.getUsedConstants else #[]
    | _ => ((bodyOf info).map (·.getUsedConstants)).getD #[]

def reachable (roots : Array Name) (next : Name → Array Name) : Std.HashSet Name := Id.run do
  let mut seen : Std.HashSet Name := {}
  let mut pending := roots
  while h : 0 < pending.size do
    let name := pending.back
    pending := pending.pop
    unless seen.contains name do
      seen := seen.insert name
      pending := pending ++ next name
  return seen

def findTarget (statement : ModuleData) (name : String) : IO ConstantInfo := do
  let named (info : ConstantInfo) := name.toName.isSuffixOf info.name && (bodyOf info).any (·.getUsedConstants.contains ``sorryAx)
  let #[target] := statement.constants.filter named | fail s!"the statement does not declare one theorem {name}"
  return target

namespace Export

structure State where
  terms : Std.HashMap Expr Nat := {}
  written : Nat := 0
  declared : NameSet := {}

structure Context where
  env : Environment
  given : Name → Bool
  out : IO.FS.Handle

abbrev M := ReaderT Context (StateRefT State IO)

def name (n : Name) : Json := .arr (parts n) where
  parts : Name → Array Json
    | .anonymous => #[]
    | .str p s => (parts p).push s
    | .num p i => (parts p).push i

def level : Level → Json
  | .succ a => .arr #["succ", level a]
  | .max a b => .arr #["max", level a, level b]
  | .imax a b => .arr #["imax", level a, level b]
  | .param n => .arr #["param", name n]
  | _ => .arr #["zero"]

def line (parts : Array Json) : M Unit := do (← read).out.putStrLn (Json.arr parts).compress

mutual
partial def term (e : Expr) : M Json := do
  let e := e.consumeMData
  if let some number := (← get).terms[e]? then return number
  let parts : Array Json ← match e with
    | .bvar i => pure #["var", (i : Json)]
    | .sort u => pure #["sort", level u]
    | .const n us => do declare n; pure #["const", name n, toJson (us.map level)]
    | .app f a => do pure #[Json.str "app", ← term f, ← term a]
    | .lam _ t b _ => do pure #[Json.str "fun", ← term t, ← term b]
    | .forallE _ t b _ => do pure #[Json.str "forall", ← term t, ← term b]
    | .letE _ t v b _ => do pure #[Json.str "let", ← term t, ← term v, ← term b]
    | .lit (.natVal n) => pure #["nat", .str (toString n)]
    | .lit (.strVal s) => pure #["string", .str s]
    | .proj n i s => do declare n; pure #["field", name n, (i : Json), ← term s]
    | _ => fail "the proof has a hole"
  line parts
  let number := (← get).written
  modify fun s => { s with terms := s.terms.insert e number, written := number + 1 }
  return number

partial def declare (n : Name) : M Unit := do
  let { env, given, .. } ← read
  if given n || (← get).declared.contains n then return
  let some info := env.find? n | fail s!"{n} is not declared"
  modify fun s => { s with declared := s.declared.insert n }
  let params := toJson (info.levelParams.map name)
  let plain (kind : String) (more : Array Json := #[]) : M Unit := do
    let body ← (bodyOf info).toArray.mapM term
    line (#[.str kind, name n, params, ← term info.type] ++ body ++ more)
  match info with
  | .axiomInfo _ | .quotInfo _ => plain "axiom"
  | .thmInfo _ => plain "theorem"
  | .opaqueInfo _ => plain "opaque"
  | .defnInfo d => plain "def" #[match d.hints with | .regular h => h.toNat | .abbrev => "abbrev" | .opaque => "opaque"]
  | .ctorInfo c => declare c.induct
  | .recInfo r => r.all.forM declare
  | .inductInfo block =>
    let members := block.all.filterMap env.find?
    let constructors (type : ConstantInfo) := type.inductiveVal!.ctors.filterMap env.find?
    modify fun s => { s with declared := block.all.foldl (·.insert ·) s.declared }
    let types ← members.mapM fun type => do
      let made ← (constructors type).mapM fun c => return Json.arr #[name c.name, ← term c.type]
      return Json.arr #[name type.name, ← term type.type, toJson made]
    line #["inductive", params, block.numParams, toJson types]
end

/-- What the policy imported beyond the task's own imports is written out too, and so is checked like its own. -/
def run (statement : ModuleData) (target : Name) : IO Unit := do
  let env ← importModules (statement.imports.push { module := `Proof }) {}
  let importsOf (module : Name) :=
    ((env.getModuleIdx? module).map fun i => env.header.moduleData[i.toNat]!.imports.map (·.module)).getD #[]
  let modules := reachable (statement.imports.map (·.module)) importsOf
  let names := env.header.moduleNames
  let given (n : Name) := (env.getModuleIdxFor? n).any fun i => modules.contains names[i.toNat]!
  let out ← IO.FS.Handle.mk "proof.jsonl" .write
  if env.contains target then (declare target).run { env, given, out } |>.run' {}
  out.flush

end Export

namespace Read

def list (read : Json → Except String α) (json : Json) : Except String (List α) := do
  (← json.getArr?).toList.mapM read

/-- Lean packs such numbers into few bits. -/
def small (json : Json) : Except String Nat := do
  let number ← json.getNat?
  if number < 500000 then return number else throw "a number is out of range"

def name (json : Json) : Except String Name := do
  (← json.getArr?).foldlM (init := .anonymous) fun
    | parent, .str part => return .str parent part
    | parent, part => return .num parent (← part.getNat?)

partial def level : Json → Except String Level
  | .arr #[.str "zero"] => return .zero
  | .arr #[.str "succ", a] => return .succ (← level a)
  | .arr #[.str "max", a, b] => return .max (← level a) (← level b)
  | .arr #[.str "imax", a, b] => return .imax (← level a) (← level b)
  | .arr #[.str "param", n] => return .param (← name n)
  | _ => throw "not a universe"

def hints : Json → Except String ReducibilityHints
  | .str "abbrev" => return .abbrev
  | .str "opaque" => return .opaque
  | height => return .regular (← small height).toUInt32

/-- The text has no way to spell an unsafe or partial declaration, a free variable, or a recursor's rules. -/
def line (terms : Array Expr) (json : Json) : Except String (Expr ⊕ Declaration) := do
  let term (number : Json) : Except String Expr := do
    let some found := terms[← number.getNat?]? | throw "no such term"
    return found
  let head (n params type : Json) : Except String ConstantVal :=
    return { name := ← name n, levelParams := ← list name params, type := ← term type }
  let constructor : Json → Except String Constructor
    | .arr #[n, t] => return { name := ← name n, type := ← term t }
    | _ => throw "not a constructor"
  let type : Json → Except String InductiveType
    | .arr #[n, t, made] => return { name := ← name n, type := ← term t, ctors := ← list constructor made }
    | _ => throw "not an inductive type"
  let kind :: rest := (← json.getArr?).toList | throw "an empty line"
  match ← kind.getStr?, rest with
  | "var", [i] => return .inl (.bvar (← small i))
  | "sort", [u] => return .inl (.sort (← level u))
  | "const", [n, us] => return .inl (.const (← name n) (← list level us))
  | "app", [f, a] => return .inl (.app (← term f) (← term a))
  | "fun", [t, b] => return .inl (.lam `x (← term t) (← term b) .default)
  | "forall", [t, b] => return .inl (.forallE `x (← term t) (← term b) .default)
  | "let", [t, v, b] => return .inl (.letE `x (← term t) (← term v) (← term b) false)
  | "nat", [digits] => do
    let some number := (← digits.getStr?).toNat? | throw "not a number"
    return .inl (.lit (.natVal number))
  | "string", [s] => return .inl (.lit (.strVal (← s.getStr?)))
  | "field", [n, i, s] => return .inl (.proj (← name n) (← small i) (← term s))
  | "axiom", [n, ps, t] => return .inr (.axiomDecl { toConstantVal := ← head n ps t, isUnsafe := false })
  | "theorem", [n, ps, t, v] => return .inr (.thmDecl { toConstantVal := ← head n ps t, value := ← term v })
  | "opaque", [n, ps, t, v] =>
    return .inr (.opaqueDecl { toConstantVal := ← head n ps t, value := ← term v, isUnsafe := false })
  | "def", [n, ps, t, v, h] =>
    return .inr (.defnDecl { toConstantVal := ← head n ps t, value := ← term v, hints := ← hints h, safety := .safe })
  | "inductive", [ps, count, types] =>
    return .inr (.inductDecl (← list name ps) (← small count) (← list type types) false)
  | _, _ => throw "neither a term nor a declaration"

def declarations (text : String) : Except String (Array Declaration) := do
  let mut terms := #[]
  let mut found := #[]
  for written in text.splitOn "\n" do
    unless written.isEmpty do
      match ← line terms (← Json.parse written) with
      | .inl term => terms := terms.push term
      | .inr declaration => found := found.push declaration
  return found

end Read

namespace Judge

abbrev Lookup := Name → Option ConstantInfo

def allowed := [``propext, ``Classical.choice, ``Quot.sound]

def strayAxioms (find : Lookup) (roots : Array Name) : List Name :=
  (reachable roots fun n => ((find n).map partsOf).getD #[]).toList.filter fun n =>
    find n matches some (.axiomInfo _) && !allowed.contains n

/-- Lean makes these up and shares them between declarations, so an honest helper lemma can change their names. -/
def isMadeUp : Name → Bool
  | .str _ last => ["match_", "_proof_", "_sparseCasesOn_"].any fun (start : String) => last.startsWith start
  | _ => false

/-- Unfolds what Lean made up, and drops annotations. Neither changes a term's meaning. -/
partial def plain (find : Lookup) (e : Expr) : Expr :=
  e.replace fun
    | .mdata _ inner => plain find inner
    | .letE n t v b true => plain find (.letE n t v b false)
    | .const n levels => do
      guard (isMadeUp n)
      let info ← find n
      guard (info matches .defnInfo _ | .thmInfo _)
      plain find ((← bodyOf info).instantiateLevelParams info.levelParams levels)
    | _ => none

/-- All that a constant means: its kind, its type, and its value or constructors. Any proof is as good as another. -/
def meaning (find : Lookup) (info : ConstantInfo) : List Nat × List Name × List Expr :=
  let (kind, names, values) : List Nat × List Name × List Expr := match info with
    | .thmInfo _ => ([0], [], [])
    | .defnInfo d => ([1], [], [d.value])
    | .opaqueInfo o => ([2], [], [o.value])
    | .inductInfo t => ([3, t.numParams], t.all ++ t.ctors, [])
    | .ctorInfo c => ([4], [c.induct], [])
    | .recInfo r => ([5], r.all, [])
    | _ => ([6], [], [])
  let levels := (List.range info.levelParams.length).map fun i => Level.param (.num `u i)
  (levels.length :: kind, names, (info.type :: values).map fun e => plain find (e.instantiateLevelParams info.levelParams levels))

/-- The same kernel saw the proof when it was compiled, so only an `ill-typed` one must have gone round it. -/
def refusal : Kernel.Exception → String × String
  | .alreadyDeclared _ n => ("refused", s!"{n} is declared twice")
  | .unknownConstant _ n => ("refused", s!"{n} is not declared")
  | .other text => ("refused", text)
  | .deterministicTimeout | .excessiveMemory | .deepRecursion | .interrupted => ("refused", "it is too large")
  | _ => ("ill-typed", "it is not well typed")

def termsOf : Declaration → List Expr
  | .axiomDecl d => [d.type]
  | .thmDecl d | .defnDecl d | .opaqueDecl d => [d.type, d.value]
  | .inductDecl _ _ types _ => types.flatMap fun t => t.type :: t.ctors.map (·.type)
  | _ => []

def listed (names : List Name) : String := ", ".intercalate (names.eraseDups.map toString)

def run (statement : ModuleData) (target : ConstantInfo) : IO (String × String) := do
  let given := (← importModules statement.imports {}).toKernelEnv
  let own := Std.HashMap.ofList (statement.constants.toList.map fun info => (info.name, info))
  let stated : Lookup := fun n => own[n]? <|> given.find? n
  if let stray@(_ :: _) := strayAxioms stated target.type.getUsedConstants then
    fail s!"the statement itself rests on {listed stray}"
  let fixed := reachable #[target.name] fun n => Id.run do
    let some info := own[n]? | return #[]
    let (_, names, terms) := meaning stated info
    return (names ++ terms.flatMap (·.getUsedConstants.toList)).toArray
  IO.println "ready"
  (← IO.getStdout).flush

  let declarations ← match Read.declarations (← IO.FS.readFile "proof.jsonl") with
    | .ok declarations => pure declarations
    | .error why => return ("unreadable", why)
  -- Axioms come first: given `Lean.reduceBool`, which rests on one, the kernel would run compiled code.
  let new := declarations.toList.filterMap fun | .axiomDecl d => some d.name | _ => none
  let used := declarations.flatMap fun d => (termsOf d).toArray.flatMap (·.getUsedConstants)
  if let stray@(_ :: _) := new ++ strayAxioms given.find? used then return ("axioms", listed stray)
  let mut env := given
  for declaration in declarations do
    match env.addDeclCore 0 0 declaration none with
    | .ok next => env := next
    | .error why => return (refusal why).map id (s!"{listed declaration.getTopLevelNames}: " ++ ·)
  unless env.find? target.name |>.isSome do return ("missing", toString target.name)
  let kept (info : ConstantInfo) := (env.find? info.name).any fun found =>
    -- Whatever has a theorem's type proves it.
    let found := if info matches .thmInfo _ then .thmInfo { found.toConstantVal with value := default } else found
    meaning env.find? found == meaning stated info
  let changed := fixed.toList.filter fun n => own[n]?.any (!kept ·)
  return if changed.isEmpty then ("proved", "") else ("changed", listed changed)

end Judge

def main (arguments : List String) : IO Unit := do
  let [mode, name] := arguments | fail "usage: proofs export|judge NAME"
  initSearchPath (← IO.getEnv "LEAN_SYSROOT").get! (if mode == "export" then ["."] else [])
  let (statement, _) ← readModuleData "statement.bin"
  let target ← findTarget statement name
  if mode == "export" then Export.run statement target.name
  else
    let (verdict, detail) ← Judge.run statement target
    IO.println (Json.arr #[verdict, detail]).compress
